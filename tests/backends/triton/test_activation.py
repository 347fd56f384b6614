import pytest
import torch

from tests.support import codes
from tritonq.backends.triton.kernels.activation import activation
from tritonq.backends.triton.tiling import rules
from tritonq.core import reference
from tritonq.core.config import ACTIVATIONS, QuantParams

pytestmark = pytest.mark.usefixtures("poisoned")

GRIDS = QuantParams(0.07, -9), QuantParams(0.03, -50)


@pytest.mark.parametrize("name", [None, *ACTIVATIONS])
def test_every_code_through_every_activation(kernel_device, name):
    x = torch.arange(-128, 128).to(torch.int8)
    actual, expected = activation(x.to(kernel_device), *GRIDS, name, 0.3), reference.activation(x, *GRIDS, name, 0.3)
    steps = (actual.cpu().int() - expected).abs()
    assert steps.max() <= 1
    assert steps.sum() <= 2  # ties, which a fused multiply-add may round the other way


def test_slopes_follow_their_channel_across_tiles(kernel_device, monkeypatch):
    monkeypatch.setattr(rules, "elements_in_a_tile", lambda *_: 64)
    x, slopes, unit = codes(3, 5, 7, 2) // 4, torch.tensor([1.0, -1, 2, 0, 3]), QuantParams(1.0)
    out = activation(x.to(kernel_device), unit, unit, "leaky_relu", 0.0, slopes.to(kernel_device))
    assert torch.equal(out.cpu().float(), torch.nn.functional.prelu(x.float(), slopes))
