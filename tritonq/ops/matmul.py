"""The int8 product and its epilogue, alone and batched."""

from typing import Any

import torch
from torch import Tensor

from tritonq import reference
from tritonq.config import ACTIVATIONS, Epilogue, max_depth
from tritonq.errors import InputError
from tritonq.ops import backend
from tritonq.ops.checks import FLOAT, INTEGER, as_rows, check_input, check_weight, optional_vector, vector

_DEFAULT_PARAMS = {"leaky_relu": 0.01, "elu": 1.0}


def matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    x_zero_point: Tensor | int | None = None,
    weight_zero_point: Tensor | int | None = None,
    activation: str | None = None,
    activation_param: float | None = None,
    out_dtype: torch.dtype = torch.float32,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
) -> Tensor:
    """`activation(dequantized x @ dequantized weight.T + bias)`, summed exactly in int32. Not differentiable.

    Args:
        x: int8 codes [..., K]. `x_scale` and `x_zero_point` hold one value, or one per row.
        weight: int8 codes [N, K]. `weight_scale` and `weight_zero_point` hold one value, or N. On a GPU, operands are
            copied on each call unless they are contiguous and K is a multiple of 16.
        bias: floats; or int32, which is added to the sum before it is scaled.
        activation: relu, relu6, leaky_relu, tanh, sigmoid, hardswish, elu, gelu, gelu_tanh or silu.
        activation_param: the slope of leaky_relu (0.01) or the alpha of elu (1.0).
        out_dtype: float32, float16, bfloat16, or int8 at `out_scale` and `out_zero_point` (one value each).
    """
    check_input(x, (torch.int8,))
    check_weight(weight, 2, x.device, max_depth(x_zero_point is not None, weight_zero_point is not None))
    numbers = (x_scale, weight_scale, bias, x_zero_point, weight_zero_point, out_scale, out_zero_point)
    out = _checked(_matmul, as_rows(x), weight, numbers, activation, activation_param, out_dtype)
    return out.view(*x.shape[:-1], weight.shape[0])


def bmm(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    x_zero_point: Tensor | int | None = None,
    weight_zero_point: Tensor | int | None = None,
    activation: str | None = None,
    activation_param: float | None = None,
    out_dtype: torch.dtype = torch.float32,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
) -> Tensor:
    """`matmul` for each item of a batch: codes `x` [B, M, K] and `weight` [B, N, K] give [B, M, N].

    What goes with x holds one value, M or B * M. What goes with the weight holds one value, N or B * N.
    """
    check_input(x, (torch.int8,))
    check_weight(weight, 3, x.device, max_depth(x_zero_point is not None, weight_zero_point is not None))
    if x.dim() != 3 or x.shape[0] != weight.shape[0]:
        raise InputError(
            f"x has shape {list(x.shape)}; with weight {list(weight.shape)} it must be [{len(weight)}, M, K]"
        )
    numbers = (x_scale, weight_scale, bias, x_zero_point, weight_zero_point, out_scale, out_zero_point)
    return _checked(_bmm, x, weight, numbers, activation, activation_param, out_dtype)


def _checked(
    op: Any,
    x: Tensor,
    weight: Tensor,
    numbers: tuple[Any, ...],
    activation: str | None,
    activation_param: float | None,
    out_dtype: torch.dtype,
) -> Tensor:
    x_scale, weight_scale, bias, x_zero_point, weight_zero_point, out_scale, out_zero_point = numbers
    if x.shape[-1] != weight.shape[-1]:
        raise InputError(f"x has {x.shape[-1]} features, but weight {list(weight.shape)} takes {weight.shape[-1]}")
    if activation is not None and activation not in ACTIVATIONS:
        raise InputError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    if activation_param is not None and activation not in _DEFAULT_PARAMS:
        raise InputError(f"activation_param is for leaky_relu and elu, not for {activation}")
    if out_dtype not in (*FLOAT, torch.int8):
        raise InputError(f"out_dtype is {out_dtype}; it must be float32, float16, bfloat16 or int8")
    if out_dtype == torch.int8 and out_scale is None:
        raise InputError("int8 output needs out_scale")
    if out_dtype != torch.int8 and (out_scale is not None or out_zero_point is not None):
        raise InputError("out_scale and out_zero_point need out_dtype=torch.int8")

    rows, columns, device = x.shape[:-1], weight.shape[:-1], x.device
    with torch.no_grad():
        return op(
            x,
            weight,
            out_dtype,
            vector("x_scale", x_scale, rows, FLOAT, device),
            vector("weight_scale", weight_scale, columns, FLOAT, device),
            optional_vector("bias", bias, columns, INTEGER[:1] if _is_int32(bias) else FLOAT, device),
            optional_vector("x_zero_point", x_zero_point, rows, INTEGER, device),
            optional_vector("weight_zero_point", weight_zero_point, columns, INTEGER, device),
            optional_vector("out_scale", out_scale, (1,), FLOAT, device),
            optional_vector("out_zero_point", out_zero_point, (1,), INTEGER, device),
            activation,
            _DEFAULT_PARAMS.get(activation or "", 0.0) if activation_param is None else float(activation_param),
        )


def _is_int32(bias: Any) -> bool:
    return isinstance(bias, Tensor) and bias.dtype == torch.int32


def _run(
    x: Tensor,
    weight: Tensor,
    out_dtype: torch.dtype,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    x_zero_point: Tensor | None,
    weight_zero_point: Tensor | None,
    out_scale: Tensor | None,
    out_zero_point: Tensor | None,
    activation: str | None,
    activation_param: float,
) -> Tensor:
    weight_sum = None if x_zero_point is None else weight.sum(dim=-1, dtype=torch.int32)
    x_sum = None if weight_zero_point is None else x.sum(dim=-1, dtype=torch.int32)
    if x_sum is not None and x_zero_point is not None:
        x_sum -= x.shape[-1] * x_zero_point
    epilogue = Epilogue(
        *(out_dtype, x_scale, weight_scale, bias, x_zero_point, weight_sum, weight_zero_point, x_sum),
        *(out_scale, out_zero_point, activation, activation_param),
    )
    if x.shape[:-1].numel() * weight.shape[-2] == 0:
        return _fake(x, weight, out_dtype)
    ops: Any = backend.select(x.device) if x.numel() else reference  # with K = 0 only the bias remains
    return (ops.matmul if x.dim() == 2 else ops.bmm)(x, weight, epilogue)


def _fake(x: Tensor, weight: Tensor, out_dtype: torch.dtype, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=out_dtype)


_matmul, _bmm = (torch.library.custom_op(f"tritonq::{name}", _run, mutates_args=()) for name in ("matmul", "bmm"))
_matmul.register_fake(_fake)
_bmm.register_fake(_fake)
