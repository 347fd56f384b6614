import copy

import pytest
import torch
from torch import nn

from tests.support import codes, sqnr
from tritonq import QTensor, TritonqError
from tritonq import nn as qnn


@pytest.mark.parametrize("mode", ["identity", "relu", "sigmoid", "h_swish"])
@pytest.mark.parametrize("integer_bias", [False, True])
def test_batch_matmul_activation(device, mode, integer_bias):
    x, weight, bias = QTensor(codes(3, 21, 5), 0.02), QTensor(codes(3, 4, 21), 0.003), torch.randint(-9999, 9999, (4,))
    layer = qnn.BatchMatMulActivation(3, 21, 4, nonlinear_mode=mode).to(device)
    layer.set_weight_bias(weight, bias.int() if integer_bias else bias * 0.02 * 0.003)
    layer.scale = 0.03
    state, layer = layer.state_dict(), qnn.BatchMatMulActivation(3, 21, 4, nonlinear_mode=mode).to(device)
    layer.load_state_dict(state)
    y = (weight.codes.long() @ x.codes.long() + bias[:, None]).double() * 0.02 * 0.003
    y = {"identity": y, "relu": y.relu(), "sigmoid": y.sigmoid(), "h_swish": y * (y + 3).clamp(0, 6) / 6}[mode]
    assert (layer(x.to(device)).codes.cpu() - y.div(0.03).clamp(-128, 127)).abs().max() < 0.501


def test_the_nonlinear_mode_survives_every_constructor():
    module, x = nn.Module(), QTensor.quantize(torch.randn(2, 8, 3), 0.03)
    module.weight, module.bias, module.nonlinear_mode = nn.Parameter(torch.randn(2, 4, 8)), torch.randn(4), "relu"
    layer = copy.deepcopy(qnn.BatchMatMulActivation.from_float(module, 0.05, -128))
    assert layer.nonlinear_mode == "relu"
    assert sqnr(layer(x).dequantize(), (module.weight @ x.dequantize() + module.bias[:, None]).relu()) > 35


X = QTensor(torch.zeros(2, 3, dtype=torch.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qnn.BatchMatMulActivation(1, 2, 3, nonlinear_mode="gelu"), "unknown nonlinear_mode 'gelu'"),
        (lambda: qnn.BatchMatMulActivation(1, 2, 3)(X), r"takes \[1, 2, N\]"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TritonqError, match=message):
        call()
