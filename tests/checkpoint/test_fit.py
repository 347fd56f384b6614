"""No loader makes up a tensor that the files lack, or drops a scale that they have."""

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import tritonq
from tests import models
from tests.checkpoint.test_native import edit, saved
from tests.support import sqnr
from tritonq import TritonqError
from tritonq.checkpoint import native
from tritonq.cli import main

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("exclude", [(), "*.layers.1"])
def test_a_config_with_another_number_of_layers_is_refused(tmp_path, depth, exclude):
    edit(saved(tritonq.convert(models.llama(), exclude=exclude), tmp_path) / "config.json", num_hidden_layers=depth)
    for load in (tritonq.load, AutoModelForCausalLM.from_pretrained, AutoModel.from_pretrained, native.verify):
        with pytest.raises(TritonqError, match=rf"layers\.{max(depth - 1, 1)}\."):
            load(tmp_path)


def test_diffusers_makes_no_layer_up(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    model = kind(num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=8, num_embeds_ada_norm=4)
    edit(saved(tritonq.convert(model.eval()), tmp_path) / "config.json", num_layers=2)
    for load in (tritonq.load, kind.from_pretrained):
        with pytest.raises(TritonqError, match=r"it lacks transformer_blocks\.1\."):
            load(tmp_path)


def assert_not_converted(folder, capsys, message):
    with pytest.raises(TritonqError, match=message):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=tritonq.TritonqConfig())
    for options in ([], ["--calibration", "self"]):
        assert main(["convert", str(folder), str(folder / "out"), *options]) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_float_model_that_lacks_a_layer_is_not_converted(tmp_path, capsys):
    models.llama().save_pretrained(tmp_path)
    edit(tmp_path / "config.json", num_hidden_layers=3)
    assert_not_converted(tmp_path, capsys, "model.layers.2.")


def write_fp8(folder, kind="llama"):
    """With a scale for each block of 64 by 64. Returns the float model."""
    (model := models.causal(kind, intermediate_size=128, num_key_value_heads=4)).save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "proj" in name or "experts" in name]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale.repeat([size // 64 for size in tensors[name].shape])
    safetensors.torch.save_file({name: own.clone() for name, own in tensors.items()}, folder / "model.safetensors")
    return model


def test_scales_that_the_config_does_not_declare_are_not_dropped(tmp_path, capsys):
    write_fp8(tmp_path)
    assert_not_converted(tmp_path, capsys, "weight_scale_inv, which its config does not declare")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_command_converts_an_fp8_folder(tmp_path, kind):
    model, ids = write_fp8(tmp_path / "fp8", kind), models.tokens()
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    edit(tmp_path / "fp8" / "config.json", quantization_config=quantization)
    assert main(["convert", str(tmp_path / "fp8"), str(tmp_path / "int8")]) == 0
    assert sqnr(tritonq.load(tmp_path / "int8")(ids).logits, model(ids).logits) > 22


LAYERS = {
    "linear": (lambda: nn.Linear(64, 8), "weight"),
    "convolution": (lambda: nn.Conv2d(16, 16, 3), "weight"),
    "embedding": (models.llama, "model.embed_tokens.weight"),
    "experts": (lambda: models.causal("mixtral"), "model.layers.0.mlp.experts.down_proj"),
}


@pytest.mark.parametrize(
    ("dtype", "suffix"), [(torch.bfloat16, "_scale"), (torch.float32, "_scale_inv"), (torch.float8_e4m3fn, None)]
)
@pytest.mark.parametrize(("build", "name"), LAYERS.values(), ids=LAYERS)
def test_a_state_dict_that_another_tool_has_quantized_is_refused(build, name, dtype, suffix):
    state = (model := build()).state_dict()
    tritonq.convert(model := nn.ModuleDict({"m": model}), include="*", embeddings="embed" in name, smooth=False)
    state[name] = state[name].to(dtype)
    if suffix:
        state[name + suffix] = torch.full((len(state[name]),), 1e-3)
    with pytest.raises(TritonqError, match="quantized by another tool"):
        model["m"].load_state_dict(state, strict=False)
