"""What `.weight` of an int8 layer is, for parents that look at their child's."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor

from tritonq.core.errors import InputError, TritonqWarning


class Layer(Protocol):
    """What the stand-in needs of an int8 layer."""

    _label: str
    is_read_directly: bool

    def rescale(self, factor: float) -> None: ...

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...


_METADATA = {"size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "__len__"}
_METADATA |= {"stride", "is_contiguous", "get_device", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "data"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
_RESCALINGS = {"mul_": 1, "__imul__": 1, "div_": -1, "__idiv__": -1, "__itruediv__": -1}


def reads_values(func: Any, args: Sequence[Any], weight: Tensor) -> bool:
    """Whether the call `func(*args)`, which takes `weight`, needs more of it than its shape, dtype and device."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return func.__self__.__name__ in _PROPERTIES_WITH_VALUES
    return name not in _METADATA and not (name in ("to", "type_as") and len(args) > 1 and args[1] is weight)


def writes_to(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the call changes."""
    name = getattr(func, "__name__", "")
    if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
        return flatten([args[0] if args else kwargs.get("tensor")])
    return flatten([kwargs.get("out")])


def factor_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """The positive number by which the call multiplies its first argument in place, if it does that."""
    power = _RESCALINGS.get(getattr(func, "__name__", ""))
    is_number = len(args) == 2 and not kwargs and isinstance(args[1], int | float) and 0 < args[1] < math.inf
    return args[1] ** power if power and is_number else None


class FloatWeight(Tensor):
    """Has the float weight's shape, dtype and device, and no storage of its own.

    A parent that casts its input to `child.weight.dtype` gets the right answer for free, and `F.linear(x, weight)` and
    `x @ weight.T` run in int8. Any other use of the values gets them dequantized, with a warning. Multiplying it in
    place by a positive number, as RWKV does, changes the scales. Any other write raises, since it would land in a
    throwaway copy.
    """

    layer: Layer
    _is_hf_initialized = True  # keeps transformers from initialising it
    like: Tensor
    values_of: Callable[[], Tensor]
    is_whole = True  # and not a view of a dequantized copy
    out_dim: int | None  # of the outputs, if this is the whole matrix of a linear layer

    @staticmethod
    def of(layer: Layer, like: Tensor, values_of: Callable[[], Tensor], out_dim: int | None) -> "FloatWeight":
        weight = like.as_subclass(FloatWeight)
        weight.layer, weight.like, weight.values_of, weight.out_dim = layer, like, values_of, out_dim
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        weight = next(item for item in flatten((*args, *kwargs.values())) if isinstance(item, FloatWeight))
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if not reads_values(func, args, weight):
            return func(*(arg.like if isinstance(arg, FloatWeight) else arg for arg in args), **kwargs)
        if name.startswith("requires_grad") and not any((*args[1:], *kwargs.values()) or [True]):
            return weight  # it is frozen already
        if args and args[0] is weight and weight.is_whole and (factor := factor_of(func, args, kwargs)) is not None:
            weight.layer.rescale(factor)
            return weight
        if any(isinstance(item, FloatWeight) for item in writes_to(func, args, kwargs)):
            raise InputError(
                f"{weight.layer._label} is int8, so its weight cannot be written; "
                "change it before `convert`, or merge adapters into it with tritonq.merge_lora"
            )
        if name in ("data", "detach"):
            return weight
        if name in ("T", "t", "mT") and weight.out_dim is not None:
            return FloatWeight.of(weight.layer, weight.like.T, lambda: weight.values_of().T, 1 - weight.out_dim)
        if len(args) > 1 and args[1] is weight and not isinstance(args[0], FloatWeight):
            if func is F.linear and weight.out_dim == 0:
                return weight.layer._multiply(args[0], *args[2:], **kwargs)
            if name in ("matmul", "__matmul__", "mm") and weight.out_dim == 1 and not kwargs:
                return weight.layer._multiply(args[0])
        return _in_float(func, args, kwargs)


def flatten(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (flatten(value) if isinstance(value, list | tuple) else [value])]


def _in_float(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    copies: dict[int, Layer] = {}

    def with_values(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(with_values, value))
        if not isinstance(value, FloatWeight):
            return value
        value.layer.is_read_directly = True  # `report` shows it
        warnings.warn(
            f"the weight of {value.layer._label} was read directly, so it was dequantized and that use runs in float; "
            "if the model does this on every call, pass the layer to convert(exclude=...)",
            TritonqWarning,
            stacklevel=2,
        )
        copy = value.values_of()
        copies[copy.untyped_storage().data_ptr()] = value.layer
        return copy

    def read_only(result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(read_only, result))
        if type(result) is Tensor and not result.is_sparse and (at := result.untyped_storage().data_ptr()) in copies:
            view = FloatWeight.of(copies[at], result, lambda: result, None)
            view.is_whole = False
            return view
        return result

    return read_only(func(*with_values(args), **{key: with_values(value) for key, value in kwargs.items()}))
