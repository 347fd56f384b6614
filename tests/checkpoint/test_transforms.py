"""compressed-tensors folders with rotations or other names on disk, against that library's own forward."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import tritonq
from tests import models
from tests.checkpoint.test_compressed_tensors import FORMAT, compressed_by_the_library, edit, simulated, with_outliers
from tests.support import sqnr
from tritonq import TritonqError, TritonqWarning
from tritonq.nn.scaling import Scaling

transform = pytest.importorskip("compressed_tensors.transform")

pytestmark = pytest.mark.usefixtures("no_grad")

ROTATED = "compressed-tensors-rotated"


def in_the_library(folder):
    """transformers leaves the transforms out, so the library adds those that are not in the weights."""
    edit(folder, lambda config: config.pop("transformers_weights", None))
    config = json.loads((folder / "config.json").read_text())["quantization_config"]["transform_config"]
    config, model = transform.TransformConfig.model_validate(config), simulated(folder)
    for scheme in config.config_groups.values():
        scheme.apply = [step for step in scheme.apply if step.is_online()]
    model(models.tokens())  # it decompresses the weights
    transform.apply_transform_config(model, config)
    return model


@pytest.mark.parametrize(("activations", "decibels"), [("dynamic", 35), ("static", 45)])
def test_an_export_keeps_the_rotation(tmp_path, activations, decibels):
    model, ids = with_outliers("llama"), models.tokens(4, 32)
    tritonq.convert(model, format=ROTATED, calibration=[ids], activations=activations)
    rows = tritonq.report(model).to_frame().query("status == 'int8'")
    is_left_out = rows.name.str.endswith("down_proj")  # its 160 inputs are not whole blocks
    assert (rows.rotation == 64 * ~(is_left_out | rows.reason.str.contains("not rotated"))).all()
    assert rows.rotation.any()
    tritonq.save(model, tmp_path, ROTATED)
    loaded = tritonq.load(tmp_path)
    assert sqnr(loaded(ids).logits, model(ids).logits) > 45
    assert torch.equal(loaded.model.layers[1].self_attn.o_proj.codes, model.model.layers[1].self_attn.o_proj.codes)
    with pytest.raises(ValueError, match="rotated, which transformers leaves out"):
        simulated(tmp_path)
    assert sqnr(in_the_library(tmp_path)(ids).logits, model(ids).logits) > decibels
    assert sqnr(simulated(tmp_path)(ids).logits, model(ids).logits) < 10


def test_what_a_rotated_export_cannot_do_is_said(tmp_path):
    with pytest.raises(TritonqError, match="160 inputs are not whole blocks"):
        tritonq.save(tritonq.convert(models.llama(), smooth=False), tmp_path, ROTATED)
    mlp = (model := models.llama(intermediate_size=256)).model.layers[0].mlp
    mlp.down_proj = tritonq.nn.Int8Linear.with_scaling(mlp.down_proj, Scaling(block=256))
    with pytest.raises(TritonqError, match="rotated in blocks of 256"):
        tritonq.save(model, tmp_path, ROTATED)
    with pytest.warns(TritonqWarning, match="vLLM cannot run this export.*q_proj' has a bias"):
        tritonq.save(tritonq.convert(models.llama(attention_bias=True), format=ROTATED), tmp_path, ROTATED)


def scheme(locations, size, targets="Linear", **options):
    steps = [{"targets": targets, "location": own, "inverse": own in ("weight_input", "output")} for own in locations]
    return {"type": "hadamard", "head_dim": size, "apply": steps} | options


INPUT, OUTPUT = ("input", "weight_input"), ("weight_output", "output")
SCHEMES = {
    "ours": ({"v": scheme(INPUT, 64)}, False),
    "wide": ({"v": scheme(INPUT, 256, "re:.*down_proj")}, False),
    "in the weights": (
        {
            "r": scheme(["weight_output"], 16, "re:.*v_proj"),
            "s": scheme(["weight_input"], 16, "re:.*o_proj"),
        },
        False,
    ),
    "whole rows": ({"r": scheme(INPUT, None, "re:.*down_proj")}, True),
    "both sides": ({"v": scheme(INPUT, 32), "u": scheme(OUTPUT, 32)}, True),
}


def transformed(folder, schemes):
    model = models.causal("llama", attention_bias=True, intermediate_size=512)
    expected = model(ids := models.tokens()).logits
    transform.apply_transform_config(model, transform.TransformConfig(config_groups=schemes))
    for module in model.modules():  # transformers refuses to save the matrix that they share
        if isinstance(module, transform.TransformBase):
            module.weight = nn.Parameter(module.weight.clone())
    compressed_by_the_library(model, folder)
    return ids, expected


@pytest.mark.parametrize(("schemes", "is_requantized"), SCHEMES.values(), ids=SCHEMES)
@pytest.mark.filterwarnings("always::tritonq.TritonqWarning")
def test_the_librarys_transforms_are_read(tmp_path, recwarn, schemes, is_requantized):
    ids, expected = transformed(tmp_path, schemes)
    model = tritonq.load(tmp_path)
    assert any("quantized again" in str(warning.message) for warning in recwarn) == is_requantized
    assert tritonq.report(model).to_frame().reason.str.contains("quantized again").any() == is_requantized
    assert min(sqnr(model(ids).logits, own) for own in (expected, in_the_library(tmp_path)(ids).logits)) > 30


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "random-matrix"}, "of the type random-matrix"),
        ({"randomize": True}, "randomized"),
        (scheme(["k_cache"], 16), "at k_cache"),
        ({"head_dim": 32}, "is not the Hadamard matrix"),
        ({"head_dim": 48}, "in blocks of 48|is not the Hadamard matrix"),
    ],
)
def test_another_transform_is_refused_by_name(tmp_path, change, message):
    transformed(tmp_path, SCHEMES["ours"][0])
    edit(tmp_path, lambda own: own["quantization_config"]["transform_config"]["config_groups"]["v"].update(change))
    with pytest.raises(TritonqError, match=message):
        tritonq.load(tmp_path)


def llava():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=models.llama().config, image_token_index=0)
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize("build", [llava, lambda: models.causal("gpt_neox")], ids=["llava", "gpt_neox"])
@pytest.mark.parametrize("writer", ["library", "tritonq"])
def test_names_that_transformers_changes(tmp_path, build, writer):
    model, ids = build(), models.tokens()
    expected, names = model(ids).logits, set(model.state_dict())
    if writer == "library":
        compressed_by_the_library(model, tmp_path)
    else:
        tritonq.save(tritonq.convert(model, format=FORMAT), tmp_path, FORMAT)
    if build is llava:  # older versions of transformers keep GPT-NeoX's names
        assert not names <= set(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    for loaded in (tritonq.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert sqnr(loaded(ids).logits, expected) > 30
