"""A whole linear layer. The layer has checked the arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq import backends
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops import layer
from tritonq.ops.checks import is_transformed, needs_dispatcher


def linear(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    """`x` [..., K], floats or codes, to [..., N]."""
    if not needs_dispatcher(x, weight.bias):
        return _run(x, spec, weight)
    if torch.compiler.is_compiling() or not is_transformed():
        return _op(x, spec, weight)
    matrix = weight.matrix(spec.rotate, x.shape[-1], spec.block)
    return layer.straight_through(_op, lambda x, bias: F.linear(x, matrix, bias), x, spec, weight)


def _run(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    if x.numel() == 0:
        return layer.empty_output(x, spec, len(weight.codes))
    return backends.select(x.device).linear(spec, weight, NO_NORMS)(x)


def _input_gradient(grad: Tensor, x_shape: torch.Size, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    return grad @ weight.matrix(spec.rotate, x_shape[-1], spec.block).to(grad.dtype)


_op = layer.register("linear", f"{layer.OPTIONS}, int block", _run, _input_gradient, -1)
