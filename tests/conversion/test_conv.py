import copy

import pytest
import torch
from torch import nn

import tritonq
from tests.support import kernels, sqnr


def norm(channels, kind=nn.BatchNorm2d):
    module = kind(channels).eval()
    for tensor in (module.weight, module.bias, module.running_mean):
        tensor.data.normal_()
    module.running_var.uniform_(0.1, 2)
    module.weight.data[0] = 0
    return module


@pytest.mark.parametrize("rank", [1, 2])
@torch.no_grad()
def test_a_batch_norm_runs_in_the_epilogue(device, rank):
    conv, kind = (nn.Conv2d, nn.BatchNorm2d) if rank == 2 else (nn.Conv1d, nn.BatchNorm1d)
    model, x = nn.Sequential(conv(40, 8, 3), norm(8, kind)).to(device), torch.randn(2, 40, *[7] * rank, device=device)
    expected = model(x)
    assert tritonq.report(tritonq.convert(model)).fusions == ["Sequential: 1 runs in the epilogue of 0"]
    assert sqnr(model(x), expected) > 35


def test_stems_and_depthwise_layers_convert_only_when_named():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1)),
        torch.randn(1, 3, 9, 9),
    )
    expected, rows = model(x), tritonq.report(tritonq.convert(model)).to_frame()
    assert rows.status.tolist() == ["float", "float", "int8"]
    assert rows.reason[0].startswith("a stem")
    assert rows.reason[1].startswith("depthwise")
    assert tritonq.report(tritonq.convert(model, include=["0", "1"])).coverage == 1
    assert sqnr(model(x), expected) > 33


@pytest.mark.parametrize("alpha", [0, 0.5, 1, "auto"])
@torch.no_grad()
def test_calibration_smooths_channels_and_passes_over_empty_batches_and_zeros(alpha):
    layer, x = nn.Conv2d(12, 18, 3, groups=3), torch.randn(4, 12, 8, 8)
    x[:, 5] *= 300
    x[:, 2] = 0
    layer.weight[6:12, 1] /= 300
    rough, smooth = tritonq.convert(copy.deepcopy(layer)), copy.deepcopy(layer)
    tritonq.convert(smooth, calibration=[x[:0], x], alpha=alpha)
    assert sqnr(smooth(x), layer(x)) > 33 > 15 > sqnr(rough(x), layer(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_static_layers_fuse_their_activations_and_hand_on_codes(kernel_device, layout):
    steps = [nn.Conv2d(16, 64, 3, padding=1), norm(64), nn.ReLU(inplace=True), nn.Conv2d(64, 64, 1), nn.Hardswish()]
    steps += [nn.Dropout(), nn.Conv2d(64, 16, 3, padding=1), nn.SiLU()]
    model, x = (
        nn.Sequential(*steps).to(kernel_device).eval(),
        torch.randn(2, 16, 6, 6).to(kernel_device, memory_format=layout),
    )
    steps[1].weight.fill_(1), steps[1].running_var.fill_(1), steps[1].running_mean.zero_(), steps[1].bias.mul_(0.1)
    expected = model(x)
    tritonq.convert(model, calibration=[x], activations="static")
    assert tritonq.report(model).to_frame().fusions.tolist() == [
        "batch_norm+activation+chain",
        *["activation+chain"] * 2,
    ]
    assert sqnr(model(x), expected) > 30
    assert model(x).stride() == expected.stride()
    layout_passes = ["pixels"] * (layout != torch.channels_last)
    assert kernels(lambda: model(x)) == ["fill", "pixels", "conv", *layout_passes, "conv", "pixels", "conv"]


@torch.no_grad()
def test_a_chain_that_would_cost_accuracy_is_not_made():
    model, x = (
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)),
        torch.randn(300, 64),
    )
    model[2].weight[7] *= 100
    model[4].weight[:, 7] /= 100
    expected = model(x)
    tritonq.convert(model, calibration=[x], activations="static")
    assert tritonq.report(model).to_frame().fusions.tolist() == ["activation+chain", "activation+chain", ""]
    assert sqnr(model(x), expected) > 32


@torch.no_grad()
def test_a_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 48, "attention_head_dim": 4}
    model = diffusers.UNet2DConditionModel(sample_size=16, **blocks, **sizes).eval()
    inputs = (torch.randn(2, 4, 16, 16), torch.tensor(400), torch.randn(2, 7, 48))
    expected = model(*inputs).sample
    for options in ({}, {"calibration": [inputs]}, {"calibration": [inputs], "activations": "static"}):
        converted = tritonq.convert(copy.deepcopy(model), **options)
        assert tritonq.report(converted).coverage == 1
        assert sqnr(converted(*inputs).sample, expected) > 25
