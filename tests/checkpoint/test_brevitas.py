import json

import pytest
import safetensors.torch
import torch
from torch import nn

import tritonq
from tests.support import brevitas_entry, sqnr


def build(bias=True):
    attention = nn.ModuleDict({name: nn.Linear(12, 6, bias=False) for name in ("to_q", "to_k", "to_v")})
    layers = {
        "conv": nn.Conv2d(4, 6, 3, padding=1, bias=bias),
        "lone": nn.Linear(12, 5, bias=bias),
        "fp8": nn.Linear(12, 5),
    }
    return nn.ModuleDict(layers | {"attention": attention})


@pytest.fixture
def export(tmp_path):
    """Its biases come from bias correction: the model that loads it has none."""
    model, stacked = build(), nn.Linear(12, 18, bias=False)
    made = {"conv": brevitas_entry(model.conv, "unshifted"), "attention.to_qkv": brevitas_entry(stacked)}
    entries = {name: entry for name, (entry, _) in made.items()}
    entries["lone"] = {key: value for key, value in brevitas_entry(model.lone)[0].items() if key.startswith("smooth")}
    entries["fp8"] = brevitas_entry(model.fp8)[0] | {"input_zp_dtype": "torch.float8_e4m3fn"}
    entries["attention.out_q"] = {"act_scale": 0.1, "act_scale_shape": []}
    tensors = {key: own for key, own in model.state_dict().items() if "attention" not in key}
    safetensors.torch.save_file(
        tensors | {"attention.to_qkv.weight": stacked.weight.data}, tmp_path / "vae_params.safetensors"
    )
    (tmp_path / "vae_quant_params.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    return tmp_path, model, entries, {name: run for name, (_, run) in made.items()}


@pytest.mark.parametrize("meta", [False, True])
@torch.no_grad()
def test_an_export_with_every_kind_of_entry(export, meta):
    (folder, original, entries, simulated), x, image = export, torch.randn(7, 12), torch.randn(2, 4, 5, 5)
    with torch.device("meta" if meta else "cpu"):
        model = build(bias=False)
    with pytest.warns(tritonq.TritonqWarning, match="2 entries cannot be honoured"):
        tritonq.load(folder / "vae_quant_params.json" if meta else folder, model)
    assert sqnr(model.conv(image), simulated["conv"](image)) > 100
    assert sqnr(torch.cat([layer(x) for layer in model.attention.values()], 1), simulated["attention.to_qkv"](x)) > 100
    for name in ("lone", "fp8"):
        assert sqnr(model[name](x), original[name](x * torch.tensor(entries[name]["smoothquant_mul"]))) > 100
    assert all(part in str(tritonq.report(model)) for part in ("is FP8", "multiplier only", "attention.out_q"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gone": {"weight_scale": 1}}, "entry 'gone'"),
        ({"conv": {"input_scale": -1, "input_scale_shape": []}}, "'conv'.*positive"),
    ],
)
def test_a_bad_entry_is_named_and_the_model_is_unchanged(export, change, message):
    (folder, _, entries, _), model = export, build()
    (folder / "vae_quant_params.json").write_text(json.dumps(entries | change))
    with pytest.raises(tritonq.TritonqError, match=message):
        tritonq.load(folder, model)
    assert tritonq.report(model).coverage == 0
