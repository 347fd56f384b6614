"""Whole tiny models, with no mapping for any of them."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import transformers

import tritonq
from tests import models
from tests.support import run_python, sqnr
from tritonq.conversion.sources import LinearSource
from tritonq.core import reference
from tritonq.core.config import Quantizer
from tritonq.nn.scaling import Scaling


@pytest.mark.parametrize("kind", models.ARCHITECTURES)
@pytest.mark.parametrize("activations", [None, "dynamic", "static"])
@torch.no_grad()
def test_all_but_the_head_and_the_routers_convert_and_stay_close(kind, activations):
    model, ids = models.causal(kind), models.tokens(4, 32)
    expected = model(ids).logits
    tritonq.convert(model, **{"calibration": [ids], "activations": activations} if activations else {})
    kept = tritonq.report(model).to_frame().query("status == 'float'")
    assert {reason.split(";")[0] for reason in kept.reason} <= {"output head", "router"}
    # A token whose best experts are nearly tied may be routed differently, so the typical token is judged.
    tokens = zip(model(ids).logits.flatten(0, 1), expected.flatten(0, 1), strict=True)
    assert torch.tensor([sqnr(*pair) for pair in tokens]).quantile(0.1) > 30
    assert model.generate(ids[:1], max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 34)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_t5_generates(dtype):
    model, ids = models.t5().to(dtype), models.tokens()
    for name, module in model.named_modules():
        if name.endswith(".wo"):
            module.float()
    tritonq.convert(model, calibration=[{"input_ids": ids, "decoder_input_ids": ids[:, :5]}])
    assert tritonq.report(model).to_frame().query("status == 'float'").name.tolist() == ["lm_head"]
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 4)


def bert():
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
    return transformers.BertModel(transformers.BertConfig(vocab_size=models.VOCABULARY, **sizes)).eval()


@pytest.mark.parametrize("build", [lambda: models.causal("gemma"), lambda: models.causal("qwen2_moe"), bert])
@torch.no_grad()
def test_with_rounding_off_smoothing_and_rotation_change_nothing(build):
    model, ids = build(), models.tokens()
    expected, converted = model(ids)[0], tritonq.convert(copy.deepcopy(model), calibration=[ids])
    smoothed = {name: layer for name, layer in converted.named_modules() if isinstance(layer, tritonq.nn.Int8Linear)}
    for name, layer in smoothed.items():
        source = LinearSource(model.get_submodule(name))
        weight = source.transform(source.module.weight, Scaling(1 / layer.multiplier, flips=False))

        def forward(x, layer=layer, weight=weight):
            rows = reference.smooth(x.flatten(end_dim=-2), Quantizer(weight.shape[1], multiplier=layer.multiplier))
            return torch.nn.functional.linear(reference.rotate(rows), weight, layer.bias).unflatten(0, x.shape[:-1])

        layer.forward = forward
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            converted.set_submodule(name, module)
    torch.testing.assert_close(converted(ids)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@torch.no_grad()
def test_copies_and_casts(kind, tmp_path):
    model, ids = models.causal(kind), models.tokens()
    tritonq.convert(model, calibration=[models.tokens(4, 32)], activations="static")
    expected, table = model(ids).logits, tritonq.report(model).to_frame()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(ids).logits, expected)
        assert tritonq.report(other).to_frame().equals(table)
    scales = {name: tensor for name, tensor in model.state_dict().items() if name.endswith(("scale", "multiplier"))}
    assert sqnr(model.bfloat16()(ids).logits[:, 0], expected[:, 0]) > 25
    assert model.dtype == torch.bfloat16
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in scales.items())


@torch.no_grad()
def test_a_calibrated_state_dict_loads_in_a_new_process_into_a_plainly_converted_model(tmp_path):
    model, ids = models.causal("mixtral"), models.tokens()
    tritonq.convert(model, calibration=[ids], activations="static")
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model")
    torch.save((ids, model(ids).logits), tmp_path / "expected")
    script = f"""
        import safetensors.torch, torch, tritonq
        from tests import models
        model, (ids, expected) = tritonq.convert(models.causal("mixtral")), torch.load("{tmp_path}/expected")
        model.load_state_dict(safetensors.torch.load_file("{tmp_path}/model"))
        with torch.no_grad():
            print(torch.equal(model(ids).logits, expected))
    """
    assert run_python(script).strip() == "True"
    with pytest.raises(RuntimeError, match="Missing key"):
        models.causal("mixtral").load_state_dict(model.state_dict())


def test_a_pickle_from_before_static_scales_runs():
    layer, x = tritonq.convert(torch.nn.Linear(8, 8)), torch.randn(2, 8)
    expected = layer(x)
    del layer._buffers["input_scale"]
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


@torch.no_grad()
def test_state_dicts_load_across_conversions_that_took_other_layers():
    model, ids = models.causal("mixtral"), models.tokens()
    attention_only = tritonq.convert(copy.deepcopy(model), include="*.self_attn", smooth=False)
    with_head = tritonq.convert(copy.deepcopy(model), include=["*.self_attn", "*.experts", "lm_head"], smooth=False)
    expected, other = (
        tritonq.convert(model, smooth=False)(ids).logits,
        tritonq.convert(models.causal("mixtral"), smooth=False),
    )
    other.load_state_dict(attention_only.state_dict())
    assert torch.equal(other(ids).logits, expected)
    other.load_state_dict(with_head.state_dict())
    assert sqnr(other(ids).logits, expected) > 38
