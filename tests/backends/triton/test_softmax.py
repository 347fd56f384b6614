import tritonq
from tests.support import codes
from tritonq import QTensor
from tritonq import nn as qnn


def test_softmax_over_rows_longer_than_a_tile(kernel_device, monkeypatch):
    monkeypatch.setattr(tritonq.backends.triton.tiling.rules, "elements_in_a_tile", lambda *_: 64)
    x = QTensor(codes(3, 150).sort().values.to(kernel_device), 0.02, 7)
    assert (qnn.Softmax(-1, 2**-12, -128)(x).dequantize() - x.dequantize().softmax(-1)).abs().max() < 0.51 * 2**-12
