import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import codes
from tritonq import TritonqError, ops

pytestmark = pytest.mark.usefixtures("poisoned")


@given(batch=st.integers(1, 4), m=st.integers(1, 150), n=st.integers(1, 300), k=st.integers(1, 300))
def test_any_shape_is_exact_with_every_vector_its_own(device, batch, m, n, k):
    x, weight = codes(batch, m, k), codes(batch, k, n).mT
    x_zero, weight_zero, bias = codes(batch, m) // 8, codes(batch, n) // 8, codes(n).int()
    x_scale, weight_scale = 2.0 ** torch.randint(3, (batch, m)), 2.0 ** torch.randint(3, (batch, n))
    sums = (x.long() - x_zero[..., None]) @ (weight.long() - weight_zero[..., None]).mT + bias
    tensors = (each.to(device) for each in (x, weight, x_scale, weight_scale, bias))
    actual = ops.bmm(*tensors, x_zero_point=x_zero.to(device), weight_zero_point=weight_zero.to(device))
    assert torch.equal(actual.cpu(), sums * x_scale[..., None] * weight_scale[:, None])


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty(device, shape):
    batch, m, n, k = shape
    out = ops.bmm(
        codes(batch, m, k, device=device), codes(batch, n, k, device=device), 1.0, 1.0, torch.ones(n, device=device)
    )
    assert torch.equal(out.cpu(), torch.ones(batch, m, n))


@pytest.mark.parametrize(
    ("x", "scale", "message"),
    [
        ((3, 4, 5), 1.0, r"must be \[2, M, K\]"),
        ((2, 4, 6), 1.0, "6 features"),
        ((2, 4, 5), torch.ones(3), "1 or 4 or 8 values"),
        ((2, 4, 5), 0.0, "x_scale is 0.0"),
    ],
)
def test_a_mistake_is_named(x, scale, message):
    with pytest.raises(TritonqError, match=message):
        ops.bmm(codes(*x), codes(2, 3, 5), scale, 1.0)
