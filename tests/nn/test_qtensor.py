import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tritonq import QTensor, TritonqError


@given(scale=st.floats(1e-3, 10), zero_point=st.integers(0, 255), unsigned=st.booleans())
def test_quantize_rounds_to_even_and_saturates(device, scale, zero_point, unsigned):
    scale, shift, dtype = 2.0 ** round(scale - 5), 128 * (not unsigned), torch.uint8 if unsigned else torch.int8
    steps = torch.tensor([0.5, 1.5, -2.5, 0.6, 300, -300, float("inf"), float("nan")])
    q = QTensor.quantize((steps * scale).to(device), scale, zero_point - shift, dtype)
    expected = (torch.tensor([0, 2, -2, 1, 300, -300, 300, 0]) + zero_point).clamp(0, 255)
    assert (q.codes.cpu().tolist(), q.dtype, q.zero_point) == ((expected - shift).tolist(), dtype, zero_point - shift)
    assert torch.equal(QTensor(q.codes, q.scale, q.zero_point).dequantize().cpu(), (expected - zero_point) * scale)


X = QTensor(torch.zeros(2, 3, dtype=torch.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QTensor(torch.zeros(2), 1.0), "codes is torch.float32"),
        (lambda: QTensor(X.codes, 0.0), "scale is 0.0"),
        (lambda: QTensor.quantize(torch.zeros(2), float("inf")), "scale is inf"),
        (lambda: QTensor.quantize(torch.zeros(2), 1.0, 200), "zero_point is 200.*-128 to 127"),
        (lambda: QTensor.quantize(torch.zeros(2), 1.0, 0, torch.int16), "dtype is torch.int16"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TritonqError, match=message):
        call()
