"""A whole int8 layer, floats in and floats out: quantize, then matmul."""

from typing import Any

import torch
from torch import Tensor

from tritonq.config import Epilogue, Quantizer
from tritonq.ops import backend
from tritonq.ops.checks import as_rows, needs_dispatcher
from tritonq.ops.layer import Weights


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    rotate: bool,
    out_dtype: torch.dtype,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`x` [..., K] through codes `weight` [N, K padded to whole blocks]. The layer has checked the arguments."""
    op = _linear if needs_dispatcher(x, bias) else _run
    return op(x, weight, weight_scale, bias, multiplier, rotate, out_dtype, input_scale)


def _run(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    rotate: bool,
    out_dtype: torch.dtype,
    input_scale: Tensor | None = None,
) -> Tensor:
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)
    chosen = backend.select(x.device)
    if chosen.linear is not None:
        return chosen.linear(x, weight, weight_scale, bias, multiplier, rotate, out_dtype, input_scale)
    n, width = weight.shape
    codes, x_scale = chosen.quantize(as_rows(x), Quantizer(width, rotate, multiplier, input_scale))
    return chosen.matmul(codes, weight, Epilogue(out_dtype, x_scale, weight_scale, bias)).view(*x.shape[:-1], n)


_linear = torch.library.custom_op("tritonq::linear", _run, mutates_args=())


@_linear.register_fake
def _(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=args[4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, _, multiplier, ctx.rotate, *_ = inputs
    ctx.in_features = x.shape[-1]
    ctx.save_for_backward(weight, weight_scale, multiplier)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding counts as the identity, so gradients reach the layers before this one. The codes are frozen."""
    weight, weight_scale, multiplier = ctx.saved_tensors
    grad_x = grad @ Weights(weight, weight_scale, None, multiplier).matrix(ctx.rotate, ctx.in_features).to(grad.dtype)
    grad_bias = as_rows(grad).sum(dim=0) if ctx.needs_input_grad[3] else None
    return grad_x, None, None, grad_bias, None, None, None, None


_linear.register_autograd(_backward, setup_context=_save)
