"""Batches of a model's inputs: tensors, tuples of arguments or dicts of keywords."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from tritonq.core.errors import InputError


def batches_of(data: Any) -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping):  # iterating these would yield rows or keys
        return [data]
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"calibration must be an iterable of model inputs (tensors, tuples or dicts), not {data!r}")
    return data


def map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def tensors_in(value: object) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return tensors


def first_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)
