"""Multiply 16-bit floats in fp32 during a trial, since most CPUs emulate them many times more slowly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tritonq.calibration.batches import map_tensors

_PRODUCTS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
#: With fewer rows, a linear layer is bound by memory. With more outputs, it is a head whose copy would be very large.
_LEAST_ROWS, _MOST_OUTPUTS = 16, 1 << 15


class ProductsInFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PRODUCTS and len(args) > 1 and not kwargs and _is_slow(func, *args[:2]):
            return func(*map_tensors(Tensor.float, args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _is_slow(func: Callable[..., Any], x: Tensor, weight: Tensor) -> bool:
    if {type(x), type(weight)} - {Tensor, nn.Parameter} or x.is_nested or not x.is_cpu:
        return False
    is_worth_it = func is not F.linear or (x.shape[:-1].numel() >= _LEAST_ROWS and len(weight) <= _MOST_OUTPUTS)
    return is_worth_it and x.dtype == weight.dtype and x.dtype in (torch.float16, torch.bfloat16)
