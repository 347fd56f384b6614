"""Tiny random models and pipelines of diffusers, and inputs for them."""

import types

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_model


def flux(heads=2):
    sizes = {"attention_head_dim": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 16}
    return diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=heads, axes_dims_rope=(8, 12, 12), **sizes
    ).eval()


def wan(heads=2):
    sizes = {"attention_head_dim": 32, "in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32}
    return diffusers.WanTransformer3DModel(
        num_layers=2, num_attention_heads=heads, ffn_dim=64 * heads, rope_max_seq_len=16, **sizes
    ).eval()


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return diffusers.UNet2DConditionModel(
        8, block_out_channels=[64], layers_per_block=1, cross_attention_dim=32, **blocks
    ).eval()


@torch.no_grad()
def output(model):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    if isinstance(model, diffusers.FluxTransformer2DModel):
        ids = {"img_ids": torch.arange(24.0).view(8, 3), "txt_ids": torch.zeros(4, 3)}
        x = noise(1, 8, model.config.in_channels)
        return model(x, noise(1, 4, 32), noise(1, 32), torch.tensor([0.5]), **ids).sample
    shape = (1, 4, 2, 4, 4) if isinstance(model, diffusers.WanTransformer3DModel) else (1, 4, 8, 8)
    return model(noise(*shape), torch.tensor([500]), noise(1, 4, 32)).sample


def pipeline(transformer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=16, bos_token_id=0, eos_token_id=1, **sizes)
    absent = dict.fromkeys(("vae", "tokenizer", "text_encoder_2", "tokenizer_2"))
    result = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder=transformers.CLIPTextModel(config).eval(),
        transformer=transformer,
        **absent,
    )
    result.set_progress_bar_config(disable=True)
    return result


def latents(pipeline):
    generator = torch.Generator().manual_seed(0)
    shapes = {"prompt_embeds": (1, 4, 32), "pooled_prompt_embeds": (1, 32)}
    prompt = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return pipeline(**prompt, height=32, width=32, num_inference_steps=2, generator=generator, output_type="latent")[0]


_WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    ".to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
    "proj_out": "head.head",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
}

_DOUBLE, _SINGLE = "transformer_blocks.0.", "single_transformer_blocks.0."

#: Each of Flux's original layers, with those of diffusers that it is split into.
FLUX_LAYERS = {
    "time_in.in_layer": ["time_text_embed.timestep_embedder.linear_1"],
    "time_in.out_layer": ["time_text_embed.timestep_embedder.linear_2"],
    "vector_in.in_layer": ["time_text_embed.text_embedder.linear_1"],
    "vector_in.out_layer": ["time_text_embed.text_embedder.linear_2"],
    "txt_in": ["context_embedder"],
    "img_in": ["x_embedder"],
    "double_blocks.0.img_mod.lin": [f"{_DOUBLE}norm1.linear"],
    "double_blocks.0.txt_mod.lin": [f"{_DOUBLE}norm1_context.linear"],
    "double_blocks.0.img_attn.qkv": [f"{_DOUBLE}attn.to_{part}" for part in "qkv"],
    "double_blocks.0.txt_attn.qkv": [f"{_DOUBLE}attn.add_{part}_proj" for part in "qkv"],
    "double_blocks.0.img_attn.proj": [f"{_DOUBLE}attn.to_out.0"],
    "double_blocks.0.txt_attn.proj": [f"{_DOUBLE}attn.to_add_out"],
    "double_blocks.0.img_mlp.0": [f"{_DOUBLE}ff.net.0.proj"],
    "double_blocks.0.img_mlp.2": [f"{_DOUBLE}ff.net.2"],
    "double_blocks.0.txt_mlp.0": [f"{_DOUBLE}ff_context.net.0.proj"],
    "double_blocks.0.txt_mlp.2": [f"{_DOUBLE}ff_context.net.2"],
    "single_blocks.0.modulation.lin": [f"{_SINGLE}norm.linear"],
    "single_blocks.0.linear1": [*(f"{_SINGLE}attn.to_{part}" for part in "qkv"), f"{_SINGLE}proj_mlp"],
    "single_blocks.0.linear2": [f"{_SINGLE}proj_out"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
}
_FLUX_NORMS = {
    "double_blocks.0.img_attn": f"{_DOUBLE}attn.norm_",
    "double_blocks.0.txt_attn": f"{_DOUBLE}attn.norm_added_",
    "single_blocks.0": f"{_SINGLE}attn.norm_",
}


def original_state(model):
    """The state dict of a `flux` or a `wan`, as the code of its authors and ComfyUI name and join it."""
    state, result = model.state_dict(), {}
    if isinstance(model, diffusers.WanTransformer3DModel):
        for name, tensor in state.items():
            for ours, theirs in _WAN_NAMES.items():
                name = name.replace(ours, theirs)
            result[name] = tensor
        return result
    for name, parts in FLUX_LAYERS.items():
        for kind in ("weight", "bias"):
            joined = torch.cat([state[f"{part}.{kind}"] for part in parts])
            result[f"{name}.{kind}"] = joined.roll(len(joined) // 2, 0) if "adaLN" in name else joined
    for name, start in _FLUX_NORMS.items():
        result |= {f"{name}.norm.{part}_norm.scale": state[f"{start}{part[0]}.weight"] for part in ("query", "key")}
    return result


def narrow_flux_converter(monkeypatch, width):
    """diffusers' converter has Flux's real width written into it. This gives it another."""
    entry = single_file_model.SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    code = (converter := entry["checkpoint_mapping_fn"]).__code__
    code = code.replace(co_consts=tuple(width if value == 3072 else value for value in code.co_consts))
    monkeypatch.setitem(entry, "checkpoint_mapping_fn", types.FunctionType(code, converter.__globals__))
