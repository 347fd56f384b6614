import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import codes
from tritonq import ops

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
