"""ComfyUI's int8 files. comfy-kitchen, which ComfyUI runs them with, writes the codes and judges the results."""

import copy
import json

import comfy_kitchen
import pytest
import safetensors.torch
import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import denoisers
from tests.support import sqnr
from tritonq import TritonqError, TritonqWarning
from tritonq.nn.layer import int8_layers

pytestmark = pytest.mark.usefixtures("no_grad")

INT8 = {"format": "int8_tensorwise"}
PREFIX = "model.diffusion_model."


def marker(entry):
    return torch.tensor(list(entry if isinstance(entry, bytes) else json.dumps(entry).encode()), dtype=torch.uint8)


def quantized(state, groups):
    """`groups` has the size of the rotation of each layer that is to be int8, or None."""
    state = dict(state)
    for name, group in groups.items():
        weight = state[f"{name}.weight"]
        pair = (
            kitchen.quantize_int8_convrot_weight(weight, group) if group else kitchen.quantize_int8_tensorwise(weight)
        )
        state[f"{name}.weight"], state[f"{name}.weight_scale"] = pair
        state[f"{name}.comfy_quant"] = marker(INT8 | ({"convrot": True, "convrot_groupsize": group} if group else {}))
    return state


def written(folder, state, metadata=None):
    safetensors.torch.save_file(state, path := folder / "model.safetensors", metadata)
    return path


def judged(x, state, name, group):
    tensors = (state.get(f"{name}.{key}") for key in ("weight", "weight_scale", "bias"))
    with comfy_kitchen.use_backend("eager"):
        return comfy_kitchen.int8_linear(x, *tensors, torch.float32, bool(group), group or 256)


def assert_as_judged(actual, expected):
    """An input that lies at a tie may round either way, so a row or two may differ by more than fp32's rounding."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.75) < 1e-6
    assert errors.max() < 5e-3


def single(width=256, outputs=16):
    return nn.Sequential(nn.Linear(width, outputs))


@given(group=st.sampled_from([None, 64, 256]), blocks=st.integers(1, 3), outputs=st.integers(2, 40))
def test_the_codes_give_comfy_kitchens_results(tmp_path, group, blocks, outputs):
    model = single(width := blocks * (group or 37), outputs)
    state, x = quantized(model.state_dict(), {"0": group}), torch.randn(8, width) + 1
    assert_as_judged(tritonq.load(written(tmp_path, state), model)(x), judged(x, state, "0", group))
    assert torch.equal(model[0].codes[:, :width].abs().sort().values, state["0.weight"].abs().sort().values)


@pytest.mark.parametrize("group", [None, 64, 256])
def test_a_code_of_minus_128_in_any_column(tmp_path, device, group):
    state, x = quantized(single(256, 256).state_dict(), {"0": group}), torch.randn(8, 256)
    state["0.weight"].diagonal().fill_(-128)
    model = tritonq.load(written(tmp_path, state), single(256, 256), device=device)
    assert_as_judged(model(x.to(device)).cpu(), judged(x, state, "0", group))
    tritonq.save(model, tmp_path / "ours")
    assert torch.equal(tritonq.load(tmp_path / "ours", single(256, 256)).to(device)(x.to(device)), model(x.to(device)))


def test_a_row_with_minus_128_under_both_signs_loses_one_step_of_one_code(tmp_path):
    state, x = quantized(single().state_dict(), {"0": 256}), torch.randn(8, 256)
    state["0.weight"][5, [0, 3, 7]] = -128  # their signs are 1, -1 and -1
    model = tritonq.load(written(tmp_path, state), single())
    assert "1 of its codes are one step off" in tritonq.report(model).to_frame().reason[0]
    assert sqnr(model(x), judged(x, state, "0", 256)) > 65
    state["0.weight"][5, 0] = -127
    assert_as_judged(model(x), judged(x, state, "0", 256))


@pytest.mark.parametrize("group", [4, 16, 1024])
def test_a_rotation_that_our_kernels_lack_is_quantized_again(tmp_path, group):
    state, x = quantized(single(1024).state_dict(), {"0": group}), torch.randn(8, 1024)
    with pytest.warns(TritonqWarning, match="quantized again") as caught:
        model = tritonq.load(written(tmp_path, state), single(1024))
    assert caught[0].filename == __file__
    assert sqnr(model(x), judged(x, state, "0", group)) > 35


def test_what_comfyui_runs_in_float_is_dequantized(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 256), nn.Linear(256, 8))
    state = quantized(model.state_dict(), {"0": 64, "1": 256})
    state["1.comfy_quant"] = marker(INT8 | {"convrot": True, "full_precision_matrix_mult": True})
    tritonq.load(written(tmp_path, state), model)
    for name, group in enumerate([64, 256]):
        tensors = state[f"{name}.weight"], state[f"{name}.weight_scale"]
        torch.testing.assert_close(model[name].weight, kitchen.dequantize_int8_convrot_weight(*tensors, group))


ROTATED = INT8 | {"convrot": True}
SPELLINGS = {
    "the default size": ("", ROTATED, None),
    "params": ("", INT8 | {"params": {"convrot": True, "convrot_groupsize": 256}}, None),
    "a byte order mark": ("", json.dumps(ROTATED, indent=1).encode("utf-8-sig"), None),
    "metadata": ("", None, {"0": ROTATED}),
    "metadata without the prefix": (PREFIX, None, {"0": ROTATED, "text_encoder.0": {"format": "nvfp4"}}),
    "metadata with the prefix": (PREFIX, None, {f"{PREFIX}0": ROTATED}),
    "the prefix": (PREFIX, ROTATED, None),
}


@pytest.mark.parametrize(("prefix", "entry", "listed"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_way_to_describe_a_layer(tmp_path, prefix, entry, listed):
    state, x = quantized(single().state_dict(), {"0": 256}), torch.randn(8, 256)
    state["0.weight_scale"][3] = 0
    stored = {prefix + name: tensor for name, tensor in state.items() if "comfy" not in name}
    stored |= {f"{prefix}0.comfy_quant": marker(entry)} if entry else {}
    stored |= {"vae.weight": torch.ones(1), "vae.comfy_quant": marker({"format": "nvfp4"})} if prefix else {}
    metadata = listed and {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": listed})}
    assert_as_judged(tritonq.load(written(tmp_path, stored, metadata), single())(x), judged(x, state, "0", 256))


FAULTS = {
    "layer '1' has the format 'convrot_w4a4'": {"1.comfy_quant": marker({"format": "convrot_w4a4"})},
    "the format 'asym_w4a8_int8'": {"0.comfy_quant": marker({"format": "asym_w4a8_int8"})},
    "the format None": {"0.comfy_quant": marker({"convrot": True})},
    "not valid JSON": {"0.comfy_quant": marker(b"{'format': 1}")},
    "holds a list": {"0.comfy_quant": marker([])},
    "nested more than 64": {"0.comfy_quant": marker(b'{"a":' * 9999 + b"1" + b"}" * 9999)},
    "at most 65536 bytes": {"0.comfy_quant": torch.zeros(65537, dtype=torch.uint8)},
    "is not an object": {"0.comfy_quant": marker(INT8 | {"params": 1})},
    "'false' as convrot": {"0.comfy_quant": marker(INT8 | {"convrot": "false"})},
    "128, which is not a power of 4": {"0.comfy_quant": marker(ROTATED | {"convrot_groupsize": 128})},
    "convrot_groupsize of 0": {"0.comfy_quant": marker(ROTATED | {"convrot_groupsize": 0})},
    "no int8 matrix": {"0.weight": torch.zeros(16, 256)},
    "needs a weight_scale": {"0.weight_scale": torch.ones(4, 4)},
    "NaN or infinity": {"0.weight_scale": torch.tensor(torch.nan)},
    r"0.weight is \[16, 512\] there": {"0.weight": torch.zeros(16, 512, dtype=torch.int8)},
    "scales such as 1.scale_weight": {"1.scale_weight": torch.ones(1)},
    "1.weight is torch.int8, and the file does not say": {"1.weight": torch.zeros(4, 16, dtype=torch.int8)},
    "the model lacks 2.weight": {"2.weight": torch.ones(1)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_cannot_run_is_refused_by_name_and_changes_nothing(tmp_path, message):
    model = single().append(nn.Linear(16, 4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TritonqError, match=message):
        tritonq.load(written(tmp_path, quantized(before, {"0": 256}) | FAULTS[message]), model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_float_file_and_a_missing_model_are_named(tmp_path):
    path = written(tmp_path, single().state_dict())
    with pytest.raises(TritonqError, match="no layer in ComfyUI's int8 format"):
        tritonq.load(path, single())
    with pytest.raises(TritonqError, match="pass the model"):
        tritonq.load(path)


@pytest.mark.parametrize("build", [denoisers.flux, denoisers.wan])
def test_diffusers_models_take_the_original_names(tmp_path, monkeypatch, build):
    """The judge is the same model with each int8 layer run by comfy-kitchen."""
    denoisers.narrow_flux_converter(monkeypatch, 64)
    judge = build()
    layers = {name: layer for name, layer in judge.named_modules() if isinstance(layer, nn.Linear)}
    groups = {name: 256 if layer.in_features == 256 else 64 for name, layer in layers.items()}
    groups = {name: group for name, group in groups.items() if layers[name].in_features % 64 == 0}
    by_layer, state = quantized(judge.state_dict(), groups), denoisers.original_state(judge)
    for name, group in groups.items():
        layers[name].forward = lambda x, name=name, group=group: judged(x, by_layer, name, group)
    widths = {name: tensor.shape[1] for name, tensor in state.items() if tensor.dim() == 2}
    joined = {
        name.removesuffix(".weight"): 256 if width == 256 else 64 for name, width in widths.items() if not width % 64
    }
    path = written(tmp_path, {PREFIX + name: tensor for name, tensor in quantized(state, joined).items()})

    with torch.device("meta"):
        skeleton = build()
    for model in (skeleton, build(), skeleton):  # which by then is int8
        assert int8_layers(tritonq.load(path, model)).keys() == groups.keys()
        assert sqnr(denoisers.output(model), denoisers.output(judge)) > 55
    for name, layer in int8_layers(model).items():
        x = torch.randn(8, layer.in_features)
        assert_as_judged(layer(x), layers[name](x))
    model.save_pretrained(tmp_path / "saved")
    saved = type(model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
