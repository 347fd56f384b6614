import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonq
from tests.support import codes, kernels


@given(rows=st.integers(1, 40), k=st.integers(1, 2500), zero=st.sampled_from([None, -128, "each row's own"]))
def test_the_sums_of_rows(kernel_device, poisoned, rows, k, zero):
    x = codes(2, rows, k, device=kernel_device)
    zero = codes(2, rows, device=kernel_device).int() if isinstance(zero, str) else zero
    expected = (x.long() - (zero[..., None] if torch.is_tensor(zero) else zero or 0)).sum(dim=2)
    assert torch.equal(tritonq.backends.select(kernel_device).sums(x, zero).long(), expected)


def test_zero_points_are_summed_by_a_kernel(kernel_device):
    x, weight = codes(3, 64, device=kernel_device), codes(8, 64, device=kernel_device)
    launched = kernels(lambda: tritonq.ops.matmul(x, weight, 1.0, 1.0, x_zero_point=1, weight_zero_point=2))
    assert launched == ["sums", "sums", "decode"]
