"""Argument checks that the ops share. They read shapes, dtypes and devices, never values, so nothing synchronises."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritonq.config import FLOAT_DTYPES
from tritonq.errors import InputError

FLOAT = FLOAT_DTYPES
INTEGER = (torch.int32, torch.int64, torch.int16, torch.int8)


def check_tensor(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} is {tensor.dtype}; it must be {' or '.join(str(dtype) for dtype in dtypes)}")
    if device is not None and tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the input is on {device}")


def check_input(x: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    check_tensor("x", x, dtypes)
    if x.dim() == 0:
        raise InputError("x must have at least one dimension")


def check_weight(weight: Tensor, device: torch.device, max_depth: int) -> None:
    check_tensor("weight", weight, (torch.int8,), device)
    if weight.dim() != 2:
        raise InputError(f"weight must be [out, in], not {list(weight.shape)}")
    if weight.shape[1] > max_depth:
        raise InputError(f"{weight.shape[1]} input features could overflow int32; the limit here is {max_depth}")


def vector(name: str, tensor: Tensor, length: int, dtypes: Sequence[torch.dtype], device: torch.device) -> Tensor:
    """`tensor`, which holds one value or `length`, as a contiguous [length] of the first of `dtypes`."""
    check_tensor(name, tensor, dtypes, device)
    if tensor.numel() != length and tensor.numel() != 1:
        expected = "1 value" if length == 1 else f"1 or {length} values"
        raise InputError(f"{name} has shape {list(tensor.shape)}; it must hold {expected}")
    return tensor.reshape(-1).to(dtypes[0]).expand(length).contiguous()


def optional_vector(
    name: str, tensor: Tensor | None, length: int, dtypes: Sequence[torch.dtype], device: torch.device
) -> Tensor | None:
    return None if tensor is None else vector(name, tensor, length, dtypes, device)


def as_rows(x: Tensor) -> Tensor:
    """`x` [..., K] as [M, K]. `reshape(-1, K)` cannot tell M when K is 0."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def needs_dispatcher(x: Tensor, bias: Tensor | None) -> bool:
    """Plain inference skips the registered op, whose dispatch would cost as much host time as the launches do."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch.overrides.has_torch_function_unary(x)
        or torch.jit.is_tracing()
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
    )
