"""`from_pretrained(name, quantization_config=tritonq.TritonqConfig(...))`."""

import tempfile

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import tritonq
from tests import models
from tritonq import TritonqError
from tritonq.conversion import sources

pytestmark = pytest.mark.usefixtures("no_grad")

IDS = torch.arange(24).view(2, 12)
CASES = {
    "tied": (lambda: models.llama(tie_word_embeddings=True), {}, {}),
    "options": (models.gpt2, {"exclude": ["*.c_fc"], "fuse": False, "embeddings": True}, {"device_map": "auto"}),
    "stacked experts": (lambda: models.causal("mixtral"), {}, {"dtype": torch.bfloat16, "device_map": "cpu"}),
    "calibrated": (lambda: models.causal("gpt_neox"), {"calibration": [IDS], "activations": "static"}, {}),
}


@pytest.mark.parametrize(("build", "options", "loading"), CASES.values(), ids=CASES)
def test_it_gives_what_convert_does(tmp_path, monkeypatch, build, options, loading):
    build().save_pretrained(tmp_path / "float")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = tritonq.convert(AutoModelForCausalLM.from_pretrained(tmp_path / "float", **loading), **options)
    config = tritonq.TritonqConfig(
        **{name: iter(own) if name == "calibration" else own for name, own in options.items()}
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config, **loading)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert tritonq.report(model).fusions == tritonq.report(expected).fusions
    assert not list(tmp_path.glob("tritonq-*"))
    assert "tritonq" in repr(model.config)
    model.save_pretrained(tmp_path / "int8")
    for each in (model, tritonq.load(tmp_path / "int8")):
        assert torch.equal(each(IDS).logits, expected(IDS).logits)


def test_it_holds_one_float_layer_at_a_time(tmp_path, monkeypatch):
    models.llama().save_pretrained(tmp_path)
    layers, held, build = set(), [], sources.LinearSource.build

    def counting(source, scalings):
        held.append(sum(not layer.weight.is_meta for layer in layers if layer.weight.shape[0] != models.VOCABULARY))
        return build(source, scalings)

    monkeypatch.setattr(sources.LinearSource, "build", counting)
    with nn.modules.module.register_module_module_registration_hook(
        lambda _, __, module: layers.add(module) if type(module) is nn.Linear else None
    ):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=tritonq.TritonqConfig())
    assert (len(held), max(held)) == (14, 1)


def test_weights_in_a_pickle(tmp_path):
    (model := models.llama()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=tritonq.TritonqConfig())
    assert torch.equal(loaded(IDS).logits, tritonq.convert(model)(IDS).logits)


def test_bad_options_are_named(tmp_path):
    models.llama().save_pretrained(tmp_path)
    with pytest.raises(TritonqError, match="no option 'bits'; it takes calibration"):
        tritonq.TritonqConfig(bits=4)
    for options, device_map, message in [({"alpha": 7}, None, "alpha must be"), ({}, {"": "disk"}, "on disk")]:
        config = tritonq.TritonqConfig(**options)
        with pytest.raises(TritonqError, match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=device_map)
