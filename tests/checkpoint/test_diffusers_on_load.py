"""`quantization_config=tritonq.TritonqConfig()` in diffusers."""

import copy
import pickle

import diffusers
import pytest
import safetensors.torch
import torch
from diffusers.quantizers import PipelineQuantizationConfig
from torch import nn

import tritonq
from tests import denoisers
from tritonq import TritonqError
from tritonq.conversion import sources

pytestmark = pytest.mark.usefixtures("no_grad")


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(denoisers.output(model), denoisers.output(expected))
    assert str(tritonq.report(model)) == str(tritonq.report(expected))


CASES = {
    "flux in shards": (denoisers.flux, {"max_shard_size": "200KB"}, {"device_map": "auto"}, {}),
    "wan in bf16": (denoisers.wan, {}, {"torch_dtype": torch.bfloat16, "device_map": "cpu"}, {"smooth": False}),
    "unet in a pickle": (denoisers.unet, {"safe_serialization": False}, {}, {"exclude": "*.to_q", "smooth": False}),
}


@pytest.mark.parametrize(("build", "saving", "loading", "options"), CASES.values(), ids=CASES)
def test_from_pretrained_gives_what_convert_does(tmp_path, build, saving, loading, options):
    (original := build()).save_pretrained(tmp_path / "float", **saving)
    load, config = type(original).from_pretrained, tritonq.TritonqConfig(**options)
    expected = tritonq.convert(load(tmp_path / "float", **loading), **options)
    model, outcome = load(tmp_path / "float", quantization_config=config, output_loading_info=True, **loading)
    assert not any(outcome.values())
    assert_same(model, expected)
    assert_same(pickle.loads(pickle.dumps(model)), expected)
    model.save_pretrained(tmp_path / "int8")
    assert_same(load(tmp_path / "int8", **loading), expected)


@pytest.mark.parametrize("build", [denoisers.flux, denoisers.wan])
def test_from_single_file_gives_what_convert_does(tmp_path, monkeypatch, build):
    denoisers.narrow_flux_converter(monkeypatch, 64)
    (original := build()).save_config(tmp_path)
    state = {f"model.diffusion_model.{name}": tensor for name, tensor in denoisers.original_state(original).items()}
    safetensors.torch.save_file(state, path := str(tmp_path / "model.safetensors"))
    expected, names = tritonq.convert(copy.deepcopy(original), smooth=False), list(state)
    for source in (path, state):
        config = tritonq.TritonqConfig(smooth=False)
        assert_same(type(original).from_single_file(source, config=str(tmp_path), quantization_config=config), expected)
    assert list(state) == names


def test_it_holds_one_float_layer_of_the_blocks_at_a_time(tmp_path, monkeypatch):
    denoisers.wan(heads=1).save_pretrained(tmp_path)
    config = tritonq.TritonqConfig()
    blocks, held, build = set(), [], sources.LinearSource.build

    def counting(source, scalings):
        layers = (layer for block in blocks for layer in block.modules() if type(layer) is nn.Linear)
        held.append(sum(not layer.weight.is_meta for layer in layers))
        return build(source, scalings)

    monkeypatch.setattr(sources.LinearSource, "build", counting)
    with nn.modules.module.register_module_module_registration_hook(
        lambda _, __, module: blocks.add(module) if type(module).__name__ == "WanTransformerBlock" else None
    ):
        diffusers.WanTransformer3DModel.from_pretrained(tmp_path, quantization_config=config)
    assert (len(blocks), max(held)) == (2, 1)


def test_attention_under_its_early_names(tmp_path):
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    model = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks).eval()
    model.save_config(tmp_path)
    state = {name.replace("to_q", "query"): tensor for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    loaded = type(model).from_pretrained(tmp_path, quantization_config=tritonq.TritonqConfig(smooth=False))
    torch.testing.assert_close(loaded.state_dict(), tritonq.convert(model, smooth=False).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_pipeline(tmp_path, by_name):
    (original := denoisers.pipeline(denoisers.flux())).save_pretrained(tmp_path)
    if by_name:
        config = PipelineQuantizationConfig("tritonq", {"smooth": False})
    else:
        mapping = dict.fromkeys(("transformer", "text_encoder"), tritonq.TritonqConfig(smooth=False))
        config = PipelineQuantizationConfig(quant_mapping=mapping)
    absent = {name: None for name, part in original.components.items() if part is None}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path, quantization_config=config, **absent)
    tritonq.convert(original.transformer, smooth=False)
    assert torch.equal(denoisers.latents(pipeline), denoisers.latents(original))
    assert tritonq.report(pipeline.text_encoder).coverage == 1


NAME = "blocks.1.ffn.0.weight"
FAULTS = {
    "it lacks blocks.1.ffn.net.0.proj.weight": lambda state: state.pop(NAME),
    r"is torch.float32 \[3, 64\] there": lambda state: state.update({NAME: state[NAME][:3]}),
    "is torch.int8": lambda state: state.update({NAME: state[NAME].to(torch.int8)}),
    f"scales such as {NAME}_scale": lambda state: state.update({f"{NAME}_scale": torch.ones(1)}),
    r"tritonq.load\(file, model\)": lambda state: state.update({"blocks.1.ffn.0.comfy_quant": torch.ones(1)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_file_that_is_not_the_float_model_is_refused(tmp_path, message):
    (model := denoisers.wan()).save_config(tmp_path)
    FAULTS[message](state := denoisers.original_state(model))
    with pytest.raises(TritonqError, match=message):
        type(model).from_single_file(state, config=str(tmp_path), quantization_config=tritonq.TritonqConfig())


def test_bad_options_are_named(tmp_path):
    (model := denoisers.wan()).save_pretrained(tmp_path)
    for options, device_map, message in [({"alpha": 7}, None, "alpha must be"), ({}, {"": "disk"}, "on disk")]:
        with pytest.raises(TritonqError, match=message):
            model.from_pretrained(tmp_path, quantization_config=tritonq.TritonqConfig(**options), device_map=device_map)
