import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same_codes, codes
from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.pixels import pixels
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.core import reference
from tritonq.core.config import Quantizer, Window, group_width

pytestmark = pytest.mark.usefixtures("poisoned")


WINDOWS = [
    Window((3, 3), before=(1, 1), after=(1, 1)),
    Window((1, 1)),
    Window((1, 1), before=(1, 0), after=(1, 0), groups=2),
    *(
        Window((2, 4), before=(0, 1), after=(3, 2), groups=2, mode=mode)
        for mode in ("reflect", "replicate", "circular")
    ),
]


@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: f"{window.taps} taps, {window.mode}, {window.groups}")
@pytest.mark.parametrize("kind", ["dynamic", "static", "codes"])
@pytest.mark.parametrize(("channels", "layout"), [(200, torch.channels_last), (6, torch.contiguous_format)])
def test_pixels_are_the_references_bit_for_bit(kernel_device, window, kind, channels, layout, monkeypatch):
    if kernel_device.type == "cpu" and channels == 200:  # several tiles to a plane, and several to a program
        monkeypatch.setattr(launch, "gpu_of", lambda _: KNOWN_GPUS[90]._replace(sm_count=1))
    x = (codes(3, channels, 9, 8) if kind == "codes" else torch.randn(3, channels, 9, 8).half()).to(
        memory_format=layout
    )
    quantizer = Quantizer(group_width(channels // window.groups))
    if kind != "codes":
        quantizer = quantizer._replace(rotate=channels > 64, multiplier=torch.rand(channels) + 0.5)
        x[2, 1, 4, 4] = float("inf")
    if kind == "static":
        quantizer = quantizer._replace(scale=torch.tensor([0.02]), zero_point=torch.tensor([-20], dtype=torch.int32))
    moved = Quantizer(*(value.to(kernel_device) if torch.is_tensor(value) else value for value in quantizer))
    actual, expected = pixels(x.to(kernel_device), moved, window, 5), reference.pixels(x, quantizer, window, 5)
    assert torch.equal(actual[0][:2].cpu(), expected[0][:2])
    if kind != "codes":
        torch.testing.assert_close(actual[1].cpu(), expected[1], rtol=0, atol=0, equal_nan=True)
        assert expected[1].isnan().sum() == 1


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_borders_are_pytorchs(kernel_device, mode):
    x, window = torch.randn(2, 16, 5, 6), Window((3, 3), before=(2, 0), after=(1, 4), mode=mode)
    padded = F.pad(x, (0, 4, 2, 1), "constant" if mode == "zeros" else mode).permute(0, 2, 3, 1)
    for run in (pixels, reference.pixels):
        actual, _ = run(x.to(kernel_device), Quantizer(16), window, 0)
        assert_same_codes(actual.flatten(1), reference.quantize(padded.flatten(1), Quantizer(padded[0].numel()))[0])
