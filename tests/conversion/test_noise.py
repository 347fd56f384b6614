"""Models that take no token ids are smoothed on made-up inputs too."""

import copy

import diffusers
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.conversion.test_no_data import reasons, smoothed
from tests.support import sqnr
from tritonq.nn import Int8Conv2d, Int8Linear
from tritonq.nn.layer import int8_layers
from tritonq.nn.scaling import Scaling

HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4}
UNET = {"block_out_channels": [32], "layers_per_block": 1, "norm_num_groups": 8}
CROSS = UNET | {
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "cross_attention_dim": 24,
}
ENCODER = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
IMAGE = ENCODER | {"image_size": 32, "patch_size": 8}
TEXT = ENCODER | {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "ffn_dim": 64, "attention_heads": 2}.items()
}

MODELS = {
    "UNet2DModel": UNET | {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "num_class_embeds": 3},
    "UNet2DConditionModel": CROSS
    | {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 40},
    "AutoencoderKL": UNET,
    "FluxTransformer2DModel": HEADS
    | {
        "num_single_layers": 1,
        "joint_attention_dim": 24,
        "pooled_projection_dim": 8,
        "axes_dims_rope": (4, 6, 6),
        "guidance_embeds": True,
    },
    "WanTransformer3DModel": HEADS | {"text_dim": 24, "ffn_dim": 64, "freq_dim": 16},
    "SD3Transformer2DModel": HEADS
    | {"joint_attention_dim": 24, "caption_projection_dim": 32, "pooled_projection_dim": 8},
    "DiTTransformer2DModel": HEADS,
    "ViTModel": IMAGE,
    "ResNetModel": {"embedding_size": 16, "hidden_sizes": [32], "depths": [1]},
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGE},
    "WhisperModel": SIDES | {"d_model": 64, "max_source_positions": 20, "vocab_size": 96, "pad_token_id": 0},
    "LlavaModel": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": IMAGE | {"model_type": "clip_vision_model"},
        "image_token_index": 96,
    },
}


def build(name):
    if hasattr(diffusers, name):
        return getattr(diffusers, name)(**MODELS[name]).eval()
    kind = getattr(transformers, name)
    return kind(kind.config_class(**copy.deepcopy(MODELS[name]))).eval()


@pytest.mark.filterwarnings("ignore::tritonq.TritonqWarning")
@pytest.mark.parametrize("name", MODELS)
def test_its_config_tells_its_inputs(name):
    model, calls = build(name), []
    state = torch.get_rng_state()
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    report = tritonq.report(tritonq.convert(model))
    layers = report.to_frame().query("status == 'int8'")
    missed = layers[layers.alpha.isna() & ~layers.reason.str.contains("raised its error")]
    assert len(layers) > 1
    assert [name for name in missed.name if "multi_modal_projector" not in name] == []
    assert "made-up inputs" in str(report)
    assert calls == []
    assert torch.equal(torch.get_rng_state(), state)


def with_a_huge_channel(channel):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)).requires_grad_(False)
    model[0].weight[channel] *= 1000
    model[2].weight[:, channel] /= 1000
    return model


@given(seed=st.integers(0, 999), channel=st.integers(0, 127), make=st.sampled_from([torch.zeros, torch.randn]))
def test_example_inputs_tell_them_even_as_placeholders(seed, channel, make):
    torch.manual_seed(seed)
    model, x = with_a_huge_channel(channel), torch.randn(32, 64)
    default, plain = (tritonq.convert(copy.deepcopy(model), example_inputs=given) for given in (make(32, 64), None))
    assert sqnr(default(x), model(x)) > sqnr(plain(x), model(x)) + 10


def test_a_step_that_harms_a_layer_is_left_out():
    model = nn.Sequential(nn.Hardtanh(-1e-3, 1e-3), nn.Linear(96, 64))  # all values are of one size already
    assert "not rotated" in reasons(tritonq.convert(model, example_inputs=torch.zeros(512, 96))).pop()


def test_a_model_that_fails_on_them_converts_unsmoothed_and_says_why():
    model = build("ViTModel")
    model.config.num_channels = 5
    assert not smoothed(tritonq.convert(model)).any()
    assert "fails on a batch of made-up inputs" in reasons(model).pop()


def test_converting_while_loading_gives_the_same(tmp_path):
    (model := models.with_statistics(build("ResNetModel"))).save_pretrained(tmp_path)
    loaded = transformers.ResNetModel.from_pretrained(tmp_path, quantization_config=tritonq.TritonqConfig())
    assert "made-up inputs" in str(tritonq.report(loaded))
    torch.testing.assert_close(loaded.state_dict(), tritonq.convert(model).state_dict(), rtol=0, atol=0)


@given(seed=st.integers(0, 999), width=st.sampled_from([64, 256, 1024]), mean=st.floats(-10, 10))
@torch.no_grad()
def test_an_input_with_a_mean_loses_nothing(seed, width, mean):
    torch.manual_seed(seed)
    layer, noise = nn.Linear(width, 256, bias=False), torch.randn(16, width)
    int8 = Int8Linear.from_float(layer)
    assert sqnr(int8(noise + mean), layer(noise + mean)) > sqnr(int8(noise), layer(noise)) - 1


@given(seed=st.integers(0, 999), groups=st.sampled_from([1, 2]), size=st.sampled_from([1, 3]), rotate=st.booleans())
@torch.no_grad()
def test_a_convolutions_rounding_errors_cancel_for_its_mean_input(seed, groups, size, rotate):
    torch.manual_seed(seed)
    conv, mean = nn.Conv2d(200, 32, size, groups=groups, bias=False), torch.rand(200)
    scaling = Scaling(torch.rand(200) + 0.5, rotate=rotate)
    nearest, cancelled = (
        Int8Conv2d.with_scaling(conv, scaling._replace(input_mean=given)).float_parameter() - conv.weight
        for given in (None, mean)
    )

    def for_the_mean(errors):
        return nn.functional.conv2d(mean[:, None, None].expand(-1, size, size), errors, groups=groups).norm()

    assert for_the_mean(cancelled) < 0.4 * for_the_mean(nearest)
    assert cancelled.norm() < 1.05 * nearest.norm()


@pytest.mark.parametrize("name", ["WanTransformer3DModel", "UNet2DModel"])
def test_a_16_bit_model_gets_the_multipliers_of_its_fp32_copy(name):
    half = build(name).bfloat16()
    expected = int8_layers(tritonq.convert(copy.deepcopy(half).float()))
    for path, layer in int8_layers(tritonq.convert(half)).items():
        assert layer.float_dtype == torch.bfloat16
        if layer.is_smoothed and expected[path].is_smoothed and layer.is_rotated == expected[path].is_rotated:
            assert sqnr(layer.multiplier, expected[path].multiplier) > 25
    assert smoothed(half).mean() > 0.5
