"""Walk the tensors of a record, which is a tuple or a NamedTuple, nested to any depth."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from tensors_in(part)


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with each of its tensors replaced by what `function` gives for it."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([mapped(function, part) for part in value])
    return function(value) if isinstance(value, Tensor) else value
