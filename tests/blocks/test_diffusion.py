"""Flux's and Wan's blocks."""

import pickle

import pytest
import torch

import tritonq
from tests.blocks.support import assert_same, both, kinds, native_calls
from tests.support import kernels

diffusers = pytest.importorskip("diffusers", exc_type=ImportError)


def with_norms(model):
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.dim() == 1:
            parameter.normal_(0.7, 0.4)
    return model.eval()


def flux(batch=2):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": (4, 6, 6), "in_channels": 8}
    model = diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=24, pooled_projection_dim=24, **sizes
    )
    inputs = {"hidden_states": torch.randn(batch, 15, 8), "encoder_hidden_states": torch.randn(batch, 5, 24)}
    inputs |= {"pooled_projections": 9 * torch.randn(batch, 24), "timestep": torch.rand(batch)}
    return with_norms(model), inputs | {"img_ids": 9 * torch.rand(15, 3), "txt_ids": torch.zeros(5, 3)}


def wan(image=False, each_token=False, **options):
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "in_channels": 4, "out_channels": 16, "text_dim": 24}
    sizes |= {"image_dim": 24, "added_kv_proj_dim": 64} if image else {}
    model = diffusers.WanTransformer3DModel(num_layers=1, ffn_dim=128, freq_dim=16, **sizes | options)
    inputs = {"hidden_states": torch.randn(2, 4, 2, 6, 6), "timestep": 999 * torch.rand((2, 18) if each_token else 2)}
    inputs["encoder_hidden_states"] = torch.randn(2, 512 if image else 5, 24)
    return with_norms(model), inputs | ({"encoder_hidden_states_image": torch.randn(2, 3, 24)} if image else {})


def joined(build):
    model, inputs = build()
    model.fuse_qkv_projections()
    return model, inputs


def moved(inputs, *where):
    return {
        name: x.to(*where) if "states" in name or "pooled" in name else x.to(where[0]) for name, x in inputs.items()
    }


def obstacles(model):
    lines = str(tritonq.report(model)).splitlines()
    return [line for line in lines if line.startswith("not fused") and "blocks." in line]


def assert_blocks_match(fused, plain, inputs, least=32):
    """What each block adds to its input, which the residual would hide."""
    calls = []
    blocks = {name: module for name, module in plain.named_modules() if name.endswith("blocks.0")}
    for name, block in blocks.items():
        block.register_forward_hook(lambda _, *call, name=name: calls.append((name, *call)), with_kwargs=True)
    assert_same(fused(**inputs).sample, plain(**inputs).sample, least - 4)
    for name, args, kwargs, expected in calls[: len(blocks)]:
        actual = fused.get_submodule(name)(*args, **kwargs)
        if isinstance(expected, tuple):
            actual, expected = torch.cat(actual, dim=1), torch.cat(expected, dim=1)
        x = args[0] if args else torch.cat([kwargs["encoder_hidden_states"], kwargs["hidden_states"]], dim=1)
        assert_same(actual - x, expected - x, least)


BUILDS = {
    "flux": flux,
    "flux with one sample": lambda: flux(1),
    "flux with joined layers": lambda: joined(flux),
    "wan": wan,
    "wan with an image": lambda: wan(image=True, cross_attn_norm=False),
    "wan with a time for each token": lambda: wan(each_token=True),
    "wan with joined layers": lambda: joined(lambda: wan(image=True)),
}


@pytest.mark.parametrize("name", BUILDS)
def test_it_is_known_and_computes_the_same(name):
    model, inputs = BUILDS[name]()
    fused, plain = both(model)
    assert not obstacles(fused)
    assert "joined" in name or "shared" in kinds(fused)["to_v"]
    with native_calls() as counts:
        fused(**inputs)
    assert counts == [0] * (3 if "encoder_hidden_states_image" in inputs else 2)
    assert_blocks_match(fused, plain, inputs)
    with tritonq.use_backend("reference"):
        assert_blocks_match(fused, plain, inputs)
    assert torch.equal(pickle.loads(pickle.dumps(fused))(**inputs).sample, fused(**inputs).sample)


@pytest.mark.parametrize(("build", "products"), [(flux, 14), (wan, 7)])
def test_on_triton_a_block_is_its_layers_and_a_launch_for_the_heads(kernel_device, build, products):
    model, inputs = build()
    fused, plain = both(model.to(kernel_device), include="*blocks*")
    inputs, outs = moved(inputs, kernel_device), []
    names = kernels(lambda: outs.append(fused(**inputs).sample))
    assert (names.count("quantize"), names.count("turn")) == (products, 3 if build is flux else 2)
    with tritonq.use_backend("reference"):
        assert_same(outs[0], plain(**inputs).sample)


def test_wan_in_bf16_keeps_its_norms_in_fp32():
    model, inputs = wan()
    model.bfloat16().blocks[0].norm2.float()
    fused, plain = both(model)
    assert not obstacles(fused)
    assert_blocks_match(fused, plain, moved(inputs, "cpu", torch.bfloat16), least=24)


def test_a_compiled_block_has_no_graph_break():
    model, inputs = flux()
    expected = tritonq.convert(model)(**inputs).sample
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert_same(model(**inputs).sample, expected)


def another_processor(model):
    processor = model.transformer_blocks[0].attn.processor
    model.set_attn_processor(type("Custom", (type(processor),), {"__call__": lambda _, *args: processor(*args)})())


def adapter(model):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_k"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (another_processor, "attention processor that tritonq does not know"),
        (adapter, "wrapped by an adapter"),
        (lambda model: model.set_attention_backend("_native_math"), "another attention back end"),
        (lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig(0.0)), "as by a cache"),
        (
            lambda model: [
                module.to_v.register_forward_hook(lambda *_: None)
                for module in model.modules()
                if hasattr(module, "to_v")
            ],
            "is hooked",
        ),
    ],
)
def test_what_a_fused_block_would_miss_makes_it_run_unfused(change, reason):
    model, inputs = flux()
    fused, plain = both(model)
    fused(**inputs), fused(**inputs)  # so that it has a plan
    with diffusers.attention_backend("native"):  # which restores the default afterwards
        outs = []
        for each in (fused, plain):
            torch.manual_seed(0)
            change(each)
            with each.cache_context("conditional"):
                outs.append(each(**inputs).sample)
        assert [reason in line for line in obstacles(fused)].count(True) == 2
    assert torch.equal(*outs)


def test_context_parallelism_runs_unfused():
    model = tritonq.convert(wan()[0])
    model.blocks[0].attn1.processor._parallel_config = diffusers.ParallelConfig()
    assert "context parallelism" in obstacles(model)[0]
