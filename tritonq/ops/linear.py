"""A whole linear layer. The layer has checked the arguments."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq import backends
from tritonq.core.config import BLOCK
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops import layer
from tritonq.ops.checks import as_rows, is_transformed, needs_dispatcher


def linear(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    """`x` [..., K], floats or codes, to [..., N]."""
    if not needs_dispatcher(x, weight.bias):
        return _run(x, spec, weight)
    if torch.compiler.is_compiling() or not is_transformed():
        return _op(x, spec, weight)
    matrix = weight.matrix(spec.rotate, x.shape[-1], spec.block)
    return layer.straight_through(_op, lambda x, bias: F.linear(x, matrix, bias), x, spec, weight)


def _op(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    if weight.sums is not None or weight.zero_point is not None:
        return _with_zero_points(x, spec, weight)
    tensors = (weight.codes, weight.scale, weight.bias, weight.multiplier)
    return _symmetric(x, *tensors, spec.rotate, spec.out_dtype, weight.input_scale, spec.block)


def _run(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    if x.numel() == 0:
        return layer.empty_output(x, spec, len(weight.codes))
    return backends.select(x.device).linear(spec, weight, NO_NORMS)(x)


def _input_gradient(grad: Tensor, x_shape: torch.Size, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    return grad @ weight.matrix(spec.rotate, x_shape[-1], spec.block).to(grad.dtype)


_with_zero_points = layer.register("fused_linear", layer.OPTIONS, _run, _input_gradient, -1)


@torch.library.custom_op("tritonq::linear", mutates_args=())
def _symmetric(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    rotate: bool,
    out_dtype: torch.dtype,
    input_scale: Tensor | None = None,
    block: int = BLOCK,
) -> Tensor:
    own = QuantizedWeight(weight, weight_scale, bias, multiplier, input_scale)
    return _run(x, LayerSpec(x.shape[-1], out_dtype, rotate, block=block), own)


@_symmetric.register_fake
def _(
    x: Tensor, weight: Tensor, scale: Any, bias: Any, multiplier: Any, rotate: Any, out_dtype: Any, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, _, multiplier, rotate, out_dtype, _, block = inputs
    ctx.x_shape, ctx.spec = x.shape, LayerSpec(x.shape[-1], out_dtype, rotate, block=block)
    ctx.save_for_backward(weight, weight_scale, None, multiplier)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding counts as the identity, so gradients reach the layers before this one. The codes are frozen."""
    grad_x = _input_gradient(grad, ctx.x_shape, ctx.spec, QuantizedWeight(*ctx.saved_tensors))
    grad_bias = as_rows(grad).sum(dim=0) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None, None, None, None, None


_symmetric.register_autograd(_backward, setup_context=_save)
