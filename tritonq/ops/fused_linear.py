"""A linear layer with any of: int8 input, zero points, an activation, int8 output."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.ops import backend
from tritonq.ops.checks import as_rows, needs_dispatcher
from tritonq.ops.layer import Steps, Weights, register


def fused_linear(x: Tensor, weights: Weights, steps: Steps) -> Tensor:
    """`x` [..., K], floats or codes, to [..., N]. The layer has checked the arguments."""
    return _op(x, *weights, *steps) if needs_dispatcher(x, weights.bias) else _run(x, weights, steps)


def _run(x: Tensor, weights: Weights, steps: Steps) -> Tensor:
    if x.numel() == 0:
        return _fake(x, weights, steps)
    rows, (n, width) = as_rows(x), weights.codes.shape
    if steps.x_scale is not None and rows.shape[1] != width:
        rows = F.pad(rows, (0, width - rows.shape[1]), value=steps.x_zero_point)

    def call(ops: backend.Backend) -> Tensor:
        codes, scale = (rows, None) if steps.x_scale else ops.quantize(rows, weights.quantizer(width, steps.rotate))
        epilogue = steps.epilogue(weights, scale, lambda: codes.sum(dim=1, dtype=torch.int32))
        return ops.matmul(codes, weights.codes, epilogue).view(*x.shape[:-1], n)

    return backend.select(x.device).run((x.shape, steps), (rows, *weights), call)


def _fake(x: Tensor, weights: Weights, steps: Steps) -> Tensor:
    return x.new_empty((*x.shape[:-1], weights.codes.shape[0]), dtype=steps.out_dtype)


def _input_gradient(grad: Tensor, x_shape: torch.Size, weights: Weights, steps: Steps) -> Tensor:
    return grad @ weights.matrix(steps.rotate, x_shape[-1]).to(grad.dtype)


_op = register("fused_linear", "", _run, _fake, _input_gradient, -1)
