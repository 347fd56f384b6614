import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support import codes
from tritonq.backends.triton.dispatch import Dispatcher
from tritonq.backends.triton.kernels.conv import conv
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core import reference
from tritonq.core.config import Epilogue, Window

pytestmark = pytest.mark.usefixtures("poisoned")


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def check_product(run, device, window, n, channels, channels_last, size=(13, 14)):
    """Against PyTorch's own convolution in fp64, with zero points on both sides and a scale for each plane or pixel."""
    groups = window.groups
    x, weight = codes(2, groups, *size, channels), codes(groups * n, *window.kernel, channels)
    x_scale = 2.0 ** torch.randint(3, (2, groups, *size) if window.taps == 1 else (2, groups))
    weight_zero = codes(groups * n).int()
    values = (x.double() + 7) * x_scale.view(2, groups, -1).expand(2, groups, size[0] * size[1]).view(*x.shape[:4], 1)
    filters = (weight - weight_zero.view(-1, 1, 1, 1)).permute(0, 3, 1, 2).double()
    expected = F.conv2d(
        values.permute(0, 1, 4, 2, 3).flatten(1, 2), filters, None, window.stride, 0, window.dilation, groups
    )
    x, weight = x.to(device), weight.flatten(1).to(device)
    sums = (
        weight.sum(1, dtype=torch.int32),
        weight_zero.to(device),
        reference.window_sums(x, window) + 7 * weight.shape[1],
    )
    epilogue = Epilogue(torch.float32, x_scale.to(device), torch.ones(groups * n, device=device), None, -7, *sums)
    out = run(x, weight, window, epilogue, channels_last).cpu()
    assert torch.equal(out.permute(0, 3, 1, 2) if channels_last else out, expected.float())


@given(
    window=st.builds(Window, pairs(1, 4), pairs(1, 3), pairs(1, 3), groups=st.integers(1, 3)),
    n=st.integers(1, 40),
    channels=st.sampled_from([16, 32, 64]),
    channels_last=st.booleans(),
)
def test_any_window(kernel_device, window, n, channels, channels_last):
    for run in (Dispatcher().conv, reference.conv):
        check_product(run, kernel_device, window, n, channels, channels_last)


@pytest.mark.parametrize("tile", [(128, 128, 128, 8), (64, 32, 64, 4), (16, 64, 256, 4)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_tiles_that_straddle_taps_and_images(kernel_device, tile, channels_last):
    config = MatmulConfig("grouped", *tile, 3, group_m=2)
    check_product(lambda *args: conv(*args, config), kernel_device, Window((3, 3)), 64, 192, channels_last, (9, 11))
