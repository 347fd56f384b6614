"""Whisper's and T5's blocks."""

import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.blocks.support import GREEDY, IS_EARLY, assert_same, both, kinds, logits, native_calls, needs_newer
from tests.support import kernels
from tritonq.core.weight import concatenated

LAYERS = 2


def t5(**options):
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "num_layers": LAYERS, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=models.VOCABULARY, **sizes | options)
    model = transformers.T5ForConditionalGeneration(config).eval()
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight.normal_()
    return model


def flan(**options):
    return t5(feed_forward_proj="gated-gelu", **options)


def whisper(**options):
    sizes = {"layers": LAYERS, "attention_heads": 4, "ffn_dim": 128}
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    sizes |= {"vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.1}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**sizes | tokens | options, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
    return model


def inputs(model, device="cpu"):
    """A batch, which for T5 is padded."""
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(3, 8, 40).to(device, model.dtype)}
    mask = torch.arange(20) < torch.tensor([[20], [13], [2]])
    return {"input_ids": models.tokens(3, 20).to(device), "attention_mask": mask.long().to(device)}


def steps(model, given, ids, **options):
    """The logits of a prompt, and then of one token at a time."""
    out = model(**given, decoder_input_ids=ids[:, :-2], use_cache=True, **options)
    name, found = "cache" if "cache" in out else "past_key_values", [out.logits]
    for token in ids[:, -2:].split(1, dim=1):
        found.append(model(**given, decoder_input_ids=token, **{name: out[name]}).logits)
    return torch.cat(found, dim=1)


def obstacles(model):
    lines = str(tritonq.report(model)).splitlines()
    return [line for line in lines if line.startswith("not fused") and "WhisperEncoder has" not in line]


@pytest.mark.parametrize(("build", "function"), [(t5, "eager"), (flan, "sdpa"), (whisper, "sdpa"), (whisper, "eager")])
def test_it_is_known_and_computes_the_same(build, function):
    fused, plain = both(build(attn_implementation="eager" if IS_EARLY else function))
    given, ids = inputs(plain), models.tokens(3, 12)
    assert bool(obstacles(fused)) == IS_EARLY
    with native_calls() as counts:
        assert_same(steps(fused, given, ids), steps(plain, given, ids))
    if not IS_EARLY:
        assert counts.count(3 * LAYERS) == 3
        assert kinds(fused)["v_proj" if build is whisper else "v"] == "shared"
    for length in (3, 30):
        options = given | {"decoder_input_ids": models.tokens(3, length), "use_cache": False}
        assert_same(fused(**options).logits, plain(**options).logits)
    with tritonq.use_backend("reference"):
        assert_same(steps(fused, given, ids), steps(plain, given, ids))
    assert fused.state_dict().keys() == plain.state_dict().keys()


@needs_newer
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}])
@pytest.mark.parametrize("build", [flan, whisper])
def test_generate_gives_the_same(build, options):
    fused, plain = both(build())
    first, *mask = (given := inputs(plain)).values()
    options = options | ({"attention_mask": given["attention_mask"]} if mask else {})
    with native_calls() as counts:
        actual = logits(fused, first, **options)
    assert counts.count(3 * LAYERS) == 6
    assert_same(actual, logits(plain, first, **options))


@needs_newer
def test_whisper_gives_the_same_timestamps():
    fused, plain = both(whisper())
    features, options = inputs(plain)["input_features"], GREEDY | {"return_timestamps": True, "min_new_tokens": 0}
    for model in (fused, plain):
        model.generation_config.update(no_timestamps_token_id=70, alignment_heads=[[1, 0]], allow_custom_entries=True)
    ours, theirs = (model.generate(features, return_token_timestamps=True, **options) for model in (fused, plain))
    assert torch.equal(ours["token_timestamps"], theirs["token_timestamps"])
    with native_calls() as counts:
        actual = fused.generate(features, **options)
    assert 3 * LAYERS in counts
    assert (actual > 70).any()
    assert torch.equal(actual, plain.generate(features, **options))


@needs_newer
def test_on_triton_a_step_runs_both_attentions_in_our_kernel(kernel_device):
    fused, plain = both(flan(num_layers=1, num_heads=2).to(kernel_device))
    given, ids, outs = inputs(plain, kernel_device), models.tokens(3, 4).to(kernel_device), []
    with tritonq.use_backend("reference"):
        given["encoder_outputs"] = plain.get_encoder()(**given)
        expected = steps(plain, given, ids)
    assert kernels(lambda: outs.append(steps(fused, given, ids))).count("attention") == 6
    assert_same(outs[0], expected)


@needs_newer
@pytest.mark.parametrize(
    "hooked", ["0.layer.0.SelfAttention", "0.layer.0.SelfAttention.q", "1.layer.1.EncDecAttention.k", "1"]
)
def test_a_hooked_part_of_t5_runs_as_it_is_between_fused_ones(hooked):
    (fused, plain), seen = both(flan()), []
    given, ids = inputs(plain), models.tokens(3, 5)
    fused.decoder.block.get_submodule(hooked).register_forward_hook(lambda *_: seen.append(1))
    assert_same(steps(fused, given, ids), steps(plain, given, ids))
    assert len(seen) == (1 if hooked.endswith("k") else 3)
    assert any("is hooked" in line for line in obstacles(fused)) == (hooked != "1")


@needs_newer
def test_fp16_keeps_the_models_guards_against_overflow():
    assert "overflows in fp16" in obstacles(tritonq.convert(flan().half()))[0]
    block = tritonq.convert(whisper().half()).model.encoder.layers[0]
    assert block(torch.full((1, 3, 64), 65504, dtype=torch.float16), None).max() < 65000


@needs_newer
def test_a_layer_without_a_bias_shares_the_matmul_of_those_with_one():
    attention = tritonq.convert(whisper()).model.encoder.layers[0].self_attn
    layers = attention.q_proj, attention.k_proj, attention.v_proj
    attention.v_proj.bias.fill_(2)
    joined = concatenated([layer.quantized_weight() for layer in layers])
    assert joined.bias.tolist() == attention.q_proj.bias.tolist() + [0] * 64 + [2] * 64
    attention.v_proj.bias = None
    assert concatenated([layer.quantized_weight() for layer in layers]) is None
