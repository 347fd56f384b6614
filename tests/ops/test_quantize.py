import pytest
import torch

from tritonq import TritonqError, ops


def test_ties_go_to_even(device):
    codes, scale = ops.quantize(torch.tensor([127, 0.6, -0.6, 0.5, 1.5, 2.5, -2.5], device=device))
    assert codes.tolist() == [127, 1, -1, 0, 2, 2, -2]
    assert scale.item() == 1


def test_the_zero_point_goes_in_after_rounding_and_before_the_clamp(device):
    x = torch.tensor([[-1e30, -115, -114, 0.25, 0.75, 13.5, 14, 1e30]], device=device)
    codes, _ = ops.quantize(x, scale=torch.tensor(0.5, device=device), zero_point=torch.tensor(101, device=device))
    assert codes.tolist() == [[-128, -128, -127, 101, 103, 127, 127, 127]]


@pytest.mark.parametrize("static", [False, True])
def test_a_row_that_is_not_finite_shows_in_its_own_scale(device, static):
    x = torch.randn(3, 70, device=device)
    x[0, 69], x[2, 0] = float("nan"), float("inf")
    _, scale = ops.quantize(x, rotate=True, scale=torch.ones(1, device=device) if static else None)
    assert scale.isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(("shape", "padded"), [((0, 70), 128), ((2, 0, 70), 128), ((3, 0), 0), ((2, 3, 70), 128)])
def test_shapes(device, shape, padded):
    x = torch.randn(shape, device=device)
    assert [tensor.shape for tensor in ops.quantize(x)] == [shape, shape[:-1]]
    assert [tensor.shape for tensor in ops.quantize(x, rotate=True)] == [(*shape[:-1], padded), shape[:-1]]


def test_the_input_is_left_alone(device):
    x = torch.randn(4, 64, device=device)
    before = x.clone()
    for rotate in (False, True):
        ops.quantize(x, rotate=rotate)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(4, dtype=torch.int64), {}, "x is torch.int64"),
        (torch.tensor(1.0), {}, "at least one dimension"),
        (torch.ones(4), {"multiplier": torch.ones(3)}, r"multiplier has shape \[3\]"),
        (torch.ones(4), {"multiplier": torch.ones(4, device="meta")}, "multiplier is on meta"),
        (torch.ones(4), {"scale": "0.5"}, "scale must be a tensor"),
        (torch.ones(4), {"scale": -0.5}, "must be positive and finite"),
        (torch.ones(4), {"zero_point": torch.tensor(1)}, "needs a static scale"),
    ],
)
def test_bad_arguments_are_named(x, options, message):
    with pytest.raises(TritonqError, match=message):
        ops.quantize(x, **options)
