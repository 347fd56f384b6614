"""`dequantize` and `merge_lora`."""

import copy
import pickle

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM

import tritonq
from tests import models
from tests.support import brevitas_entry, sqnr
from tritonq import TritonqError
from tritonq.nn.layer import int8_layers


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


CASES = {
    "llama": (lambda: models.causal("llama"), {"calibration": [torch.arange(24).view(2, 12)], "activations": "static"}),
    "tied and scaled": (lambda: models.causal("gemma"), {"embeddings": True}),
    "gpt2": (models.gpt2, {}),
    "mixtral": (lambda: models.causal("mixtral"), {}),
    "gpt_oss": (lambda: models.causal("gpt_oss"), {}),
}


@pytest.mark.parametrize(("build", "options"), CASES.values(), ids=CASES)
def test_a_dequantized_model_is_a_float_model(tmp_path, build, options):
    original, ids = build(), models.tokens()
    tritonq.save(tritonq.convert(copy.deepcopy(original), **options), tmp_path / "int8")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "int8").dequantize()
    ours, theirs = dict(model.named_parameters()), dict(original.named_parameters())
    assert ours.keys() == theirs.keys()
    assert all(sqnr(ours[name], theirs[name]) > 35 for name in ours if theirs[name].any())
    assert sqnr(model(ids).logits, original(ids).logits) > 30
    assert options.get("embeddings") or list(map(type, model.modules())) == list(map(type, original.modules()))
    model.save_pretrained(tmp_path / "float")
    assert "tritonq" not in (tmp_path / "float" / "config.json").read_text()
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "float")(ids).logits, model(ids).logits)
    assert sqnr(tritonq.convert(model, **options)(ids).logits, original(ids).logits) > 25


LAYERS = {
    "linear": lambda n: (nn.Linear(n, 5), [torch.randn(3, n)]),
    "conv2d": lambda n: (
        nn.Conv2d(2 * n, 4, (3, 2), padding="same", groups=2, padding_mode="reflect"),
        [torch.randn(2, 2 * n, 5, 5)],
    ),
    "conv1d": lambda n: (
        nn.Conv1d(n, 4, 3, stride=2, padding=1, bias=False, padding_mode="circular"),
        [torch.randn(2, n, 9)],
    ),
    "attention": lambda n: (nn.MultiheadAttention(2 * n, 2, add_bias_kv=True), [torch.randn(4, 2, 2 * n)] * 3),
    "cross": lambda n: (
        nn.MultiheadAttention(8, 2, kdim=n, vdim=n, bias=False),
        [torch.randn(4, 2, 8), *torch.randn(2, 3, 2, n)],
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
@given(width=st.integers(4, 100))
def test_each_kind_of_layer_comes_back_as_it_was(kind, width):
    original, inputs = LAYERS[kind](width)
    layer = tritonq.convert(copy.deepcopy(original).eval(), calibration=[tuple(inputs)])
    assert tritonq.dequantize(layer) is layer
    assert (type(layer), layer.state_dict().keys()) == (type(original), original.state_dict().keys())
    assert b"tritonq." not in pickle.dumps(layer)
    assert sqnr(layer(*inputs)[0], original(*inputs)[0]) > 30


def lora(targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(1)
    return peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False, **options)


ADAPTERS = {
    "lora": (lambda: models.llama(intermediate_size=256), {}),
    "dora": (models.llama, {"use_dora": True}),
    "float layers too": (models.llama, {"targets": ["q_proj", "lm_head"], "modules_to_save": ["model.norm"]}),
    "gpt2": (models.gpt2, {"targets": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}


@pytest.mark.filterwarnings("ignore:the weight of")  # DoRA reads it
@pytest.mark.parametrize(("build", "options"), ADAPTERS.values(), ids=ADAPTERS)
def test_a_merged_model_computes_what_the_adapted_one_did(tmp_path, build, options):
    original, ids = build(), models.tokens()
    plain = tritonq.convert(copy.deepcopy(original))
    model = peft.get_peft_model(tritonq.convert(original), lora(**options)).eval()
    expected = model(ids).logits
    model = tritonq.merge_lora(model)
    assert sqnr(model(ids).logits, expected) > 30 > 15 > sqnr(plain(ids).logits, expected)
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert tritonq.report(model).to_frame().rotation.equals(tritonq.report(plain).to_frame().rotation)
    assert tritonq.report(model).fusions == tritonq.report(plain).fusions
    model.save_pretrained(tmp_path)
    assert torch.equal(tritonq.load(tmp_path)(ids).logits, model(ids).logits)


def test_an_adapter_that_transformers_loaded(tmp_path):
    model, ids = tritonq.convert(models.llama().bfloat16()), models.tokens()
    model.add_adapter(lora())
    expected = model.eval()(ids).logits
    assert tritonq.merge_lora(model) is model
    assert sqnr(model(ids).logits, expected) > 28
    model.save_pretrained(tmp_path)
    assert {layer.float_dtype for layer in int8_layers(tritonq.load(tmp_path)).values()} == {torch.bfloat16}


@pytest.mark.parametrize("build", [lambda: nn.Linear(512, 512), lambda: nn.Conv2d(64, 256, 3)], ids=["linear", "conv"])
def test_a_change_of_less_than_half_a_step_is_not_rounded_away(build):
    model = tritonq.convert(peft.get_peft_model(nn.Sequential(build()), lora(["0"])))
    wrapper = model.get_base_model()[0]
    wrapper.lora_B["default"].weight *= (
        0.1 * wrapper.base_layer.weight_scale.mean() / wrapper.get_delta_weight("default").std()
    )
    before, change = wrapper.base_layer.weight.values_of(), wrapper.get_delta_weight("default")
    after = tritonq.merge_lora(model)[0].weight.values_of()
    assert float(((after - before) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.05)


def adapted_layer(layer, size):
    """A model of that one layer, with an adapter of that many steps of its codes."""
    model = peft.get_peft_model(nn.Sequential(layer), lora(["0"]))
    wrapper = model.get_base_model()[0]
    wrapper.lora_B["default"].weight *= size * layer.weight_scale.mean() / wrapper.get_delta_weight("default").std()
    return model, wrapper


def with_zero_points(kind):
    layer = nn.Linear(100, 48) if kind is tritonq.nn.QuantLinear else nn.Conv2d(20, 48, 3)
    return kind(layer, brevitas_entry(layer, "unsigned input")[0])


MERGEABLE = {
    "linear": lambda: tritonq.convert(nn.Linear(100, 48), calibration=[torch.randn(9, 100) * torch.rand(100)]),
    "conv": lambda: tritonq.convert(nn.Conv2d(64, 48, 3)),
    "zero points": lambda: with_zero_points(tritonq.nn.QuantLinear),
    "conv with zero points": lambda: with_zero_points(tritonq.nn.QuantConv2d),
}


@pytest.mark.parametrize("build", MERGEABLE.values(), ids=MERGEABLE)
def test_ten_merges_of_a_zero_adapter_change_no_code(build):
    state = copy.deepcopy((layer := build()).state_dict())
    for _ in range(10):
        layer = tritonq.merge_lora(adapted_layer(layer, 0)[0])[0]
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("build", MERGEABLE.values(), ids=MERGEABLE)
@given(power=st.integers(-3, 9))
def test_a_merge_rounds_once_and_merging_in_and_out_piles_nothing_up(build, power):
    torch.manual_seed(0)
    layer, errors = build(), []
    _, wrapper = adapted_layer(layer, 2.0**power)
    start, change = layer.weight.values_of(), wrapper.get_delta_weight("default")
    for sign in [1, -1] * 4:
        wrapper.set_scale("default", sign)
        wrapper.merge()
        wrapper.merged_adapters.clear()  # so that the merge is for good
        errors.append(float((layer.weight.values_of() - start - change * (sign > 0)).norm()))
    assert errors[0] < 0.025 * (start + change).norm()
    assert max(errors[-2:]) < 1.01 * max(errors[2:4]) < 1.2 * max(errors[:2])
    assert layer.weight_sum is None or torch.equal(layer.weight_sum, layer.codes.sum(dim=1, dtype=torch.int32))
    assert not layer.is_read_directly


def test_a_layer_of_zeros_takes_an_adapter():
    nn.init.zeros_((layer := nn.Linear(64, 8)).weight)
    model = peft.get_peft_model(tritonq.convert(nn.Sequential(layer)), lora(["0"]))
    change = model.get_base_model()[0].get_delta_weight("default")
    assert sqnr(tritonq.merge_lora(model)[0].weight.values_of(), change) > 35


@pytest.mark.parametrize("detour", [False, True], ids=["merged in float", "dequantized and converted meanwhile"])
def test_what_was_merged_before_the_codes_were_made_is_subtracted(detour):
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(8, 64)
    expected = model(x)
    model = peft.get_peft_model(tritonq.convert(model) if detour else model, lora(["0"]))
    model.merge_adapter()
    tritonq.convert(tritonq.dequantize(model) if detour else model, rotate=False).unmerge_adapter()
    with model.disable_adapter():
        assert sqnr(model(x), expected) > 33


def test_what_cannot_be_merged_changes_nothing():
    model = peft.get_peft_model(tritonq.convert(models.llama()), lora())
    model.get_base_model().model.layers[1].mlp.down_proj.lora_B["default"].weight[0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TritonqError, match=r"layers\.1\.mlp\.down_proj' holds NaN"):
        tritonq.merge_lora(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(TritonqError, match=r"embed_tokens' is on no int8 linear layer.*dequantize"):
        tritonq.merge_lora(
            peft.get_peft_model(tritonq.convert(models.llama(), embeddings=True), lora(["embed_tokens"]))
        )
    with pytest.raises(TritonqError, match="no adapter to merge"):
        tritonq.merge_lora(models.mlp())
    with pytest.raises(TritonqError, match="no int8 layer"):
        tritonq.dequantize(models.mlp())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_merges_into_a_dequantized_gpt2():
    model, ids = peft.get_peft_model(tritonq.convert(models.gpt2()), lora(["c_proj"])).eval(), models.tokens()
    expected = model(ids).logits
    assert sqnr(tritonq.dequantize(model).merge_and_unload()(ids).logits, expected) > 30
