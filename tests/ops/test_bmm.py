import pytest
import torch

from tests.support import codes
from tritonq import TritonqError, ops

pytestmark = pytest.mark.usefixtures("poisoned")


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
