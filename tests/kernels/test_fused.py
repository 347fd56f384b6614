"""The kernels behind the fusions."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same_codes, codes, exact_product
from tritonq import reference
from tritonq.config import Epilogue, Prologue, Quantizer
from tritonq.kernels.quantize import quantize
from tritonq.kernels.shared import shared
from tritonq.tuning.configs import MatmulConfig, QuantizeConfig

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("config", [QuantizeConfig(2, 128, 4), QuantizeConfig(1, 64, 2, resident=False)])
@pytest.mark.parametrize("kind", ["rms", "gemma", "layer", "bare layer", "silu", "sigmoid"])
def test_prologues_are_pytorchs(kernel_device, config, kind):
    x, up = (torch.randn(7, 600, device=kernel_device) + 3).half().chunk(2, dim=1)
    weight, bias = torch.randn(2, 300, device=kernel_device).half()
    wide, w, b = x.float(), weight.float(), bias.float()
    prologue, expected = {
        "rms": (Prologue(None, weight, None, "rms", 0.1), F.rms_norm(wide, [300], w, 0.1)),
        "gemma": (Prologue(None, weight, None, "rms", 0.1, 1.0), F.rms_norm(wide, [300], w + 1, 0.1)),
        "layer": (Prologue(None, weight, bias, "layer", 0.1), F.layer_norm(wide, [300], w, b, 0.1)),
        "bare layer": (Prologue(norm="layer", eps=0.1), F.layer_norm(wide, [300], eps=0.1)),
        "silu": (Prologue(up, gate="silu"), F.silu(wide) * up),
        "sigmoid": (Prologue(up, gate="sigmoid"), wide.sigmoid() * up),
    }[kind]
    plain = Quantizer(320, True, torch.rand(300, device=kernel_device) + 0.5)
    wanted = reference.quantize(expected, plain)
    for actual in (
        quantize(x, plain._replace(prologue=prologue), config),
        reference.quantize(x, plain._replace(prologue=prologue)),
    ):
        assert_same_codes(actual[0], wanted[0])
        torch.testing.assert_close(actual[1], wanted[1], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "config", [MatmulConfig("decode", 16, 32, 64, 4, 3), MatmulConfig("grouped", 64, 128, 64, 4, 3, 1, 2)]
)
@pytest.mark.parametrize("widths", [(128, 64), (70, 1, 200), (256, 64, 64)])
def test_each_part_of_a_shared_matmul_is_its_own(kernel_device, config, widths):
    m = 13 if config.variant == "decode" else 150
    x, weights = codes(m, 144, device=kernel_device), [codes(n, 144, device=kernel_device) for n in widths]
    x_scale = 2.0 ** torch.randint(3, (m,), device=kernel_device)
    scales = [2.0 ** torch.randint(3, (n,), device=kernel_device) for n in widths]
    biases = [None if i == 1 else codes(n, device=kernel_device) * 16.0 for i, n in enumerate(widths)]
    out = shared(
        x, weights, [Epilogue(torch.float32, x_scale, *own) for own in zip(scales, biases, strict=True)], config
    )
    for part, weight, scale, bias in zip(out.split([m * n for n in widths]), weights, scales, biases, strict=True):
        expected = exact_product(x, weight).to(kernel_device) * x_scale[:, None] * scale + (0 if bias is None else bias)
        assert torch.equal(part.view(m, -1), expected)
