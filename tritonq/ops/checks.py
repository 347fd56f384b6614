"""Argument checks that the ops share. They read shapes, dtypes and devices, never values, so nothing synchronises."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tritonq.core.errors import InputError, reraised

INTEGER_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8)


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


def check_weight(weight: Tensor, dims: int, device: torch.device, max_depth: int) -> None:
    check_tensor("weight", weight, (torch.int8,), device)
    if weight.dim() != dims:
        raise InputError(f"weight must be [{'batch, ' * (dims - 2)}out, in], not {list(weight.shape)}")
    if weight.shape[-1] > max_depth:
        raise InputError(f"{weight.shape[-1]} input features could overflow int32; the limit here is {max_depth}")


def vector(name: str, value: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device) -> Tensor:
    """`value` as a contiguous tensor of `shape` and the first of `dtypes`. It holds one value, one row, or them all."""
    if isinstance(value, float if dtypes[0].is_floating_point else int) and not isinstance(value, bool):
        if name.endswith("scale") and not 0 < value < math.inf:
            raise InputError(f"{name} is {value}; it must be positive and finite")
        return torch.full(tuple(shape), value, dtype=dtypes[0], device=device)
    check_tensor(name, value, dtypes, device)
    is_full = value.numel() == math.prod(shape)
    if not (is_full or value.numel() == 1 or value.numel() == shape[-1]):
        counts = dict.fromkeys((1, shape[-1], math.prod(shape)))
        expected = f"{' or '.join(map(str, counts))} value{'s' * (len(counts) > 1)}"
        raise InputError(f"{name} has shape {list(value.shape)}; it must hold {expected}")
    return value.reshape(shape if is_full else -1).to(dtypes[0]).expand(shape).contiguous()


def optional_vector(
    name: str, value: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> Tensor | None:
    return None if value is None else vector(name, value, shape, dtypes, device)


def as_rows(x: Tensor) -> Tensor:
    """`x` [..., K] as [M, K]. `reshape(-1, K)` cannot tell M when K is 0."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def is_transformed() -> bool:
    """Whether a transform of torch.func, or forward-mode differentiation, is in force."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_dispatcher(x: Tensor, bias: Tensor | None) -> bool:
    """Plain inference skips the registered op, whose dispatch would cost as much host time as the launches do."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or torch.overrides.has_torch_function_unary(x)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()  # `is_transformed`, without the cost of its call
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
    )


def check_module(taker: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{taker} takes a torch.nn.Module, not {type(model).__name__}")


def usable_device(name: str | int | torch.device) -> torch.device:
    """The device of that name, with its index. Raises InputError unless it can hold values."""
    with reraised(InputError, f"cannot use device {name!r}"):
        torch.zeros(1, device=name).cpu()
    return torch.empty(0, device=name).device
