"""What `matmul` and `bmm` share: the checks of their epilogue, and their registration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core import reference
from tritonq.core.config import ACTIVATIONS, FLOAT_DTYPES, Epilogue
from tritonq.core.errors import InputError
from tritonq.ops.checks import INTEGER_DTYPES, optional_vector, vector

_DEFAULT_PARAMS = {"leaky_relu": 0.01, "elu": 1.0}


def checked(
    op: Callable[..., Tensor],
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
    if out_dtype not in (*FLOAT_DTYPES, torch.int8):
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
            vector("x_scale", x_scale, rows, FLOAT_DTYPES, device),
            vector("weight_scale", weight_scale, columns, FLOAT_DTYPES, device),
            optional_vector("bias", bias, columns, INTEGER_DTYPES[:1] if _is_int32(bias) else FLOAT_DTYPES, device),
            optional_vector("x_zero_point", x_zero_point, rows, INTEGER_DTYPES, device),
            optional_vector("weight_zero_point", weight_zero_point, columns, INTEGER_DTYPES, device),
            optional_vector("out_scale", out_scale, (1,), FLOAT_DTYPES, device),
            optional_vector("out_zero_point", out_zero_point, (1,), INTEGER_DTYPES, device),
            activation,
            _DEFAULT_PARAMS.get(activation or "", 0.0) if activation_param is None else float(activation_param),
        )


def _is_int32(bias: object) -> bool:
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
    if x.shape[:-1].numel() * weight.shape[-2] == 0:
        return _fake(x, weight, out_dtype)
    ops: Any = backends.select(x.device) if x.numel() else reference  # with K = 0 only the bias remains
    weight_sum = None if x_zero_point is None else ops.sums(weight)
    x_sum = None if weight_zero_point is None else ops.sums(x, x_zero_point)
    epilogue = Epilogue(
        *(out_dtype, x_scale, weight_scale, bias, x_zero_point, weight_sum, weight_zero_point, x_sum),
        *(out_scale, out_zero_point, activation, activation_param),
    )
    return (ops.matmul if x.dim() == 2 else ops.bmm)(x, weight, epilogue)


def _fake(x: Tensor, weight: Tensor, out_dtype: torch.dtype, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=out_dtype)


def register(name: str) -> Callable[..., Tensor]:
    op = torch.library.custom_op(f"tritonq::{name}", _run, mutates_args=())
    op.register_fake(_fake)
    return op
