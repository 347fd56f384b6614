"""A value that a module has put off computing, so that the layer which reads it can do so in its own launches."""

import operator
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor


class Deferred:
    """It stands in for a tensor within one call of a fused module. Any use that is not foreseen computes it."""

    def __init__(self) -> None:
        self.computed: Tensor | None = None

    def compute(self) -> Tensor:
        raise NotImplementedError

    def read_by(self, layer: Any) -> Tensor:
        """The output of the int8 `layer` for this input."""
        return layer._plainly(real(self))

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`func(*args)`, which has this value among its arguments."""
        if func is F.dropout and not kwargs.get("training", True):
            return self
        return func(*real(args), **{name: real(value) for name, value in kwargs.items()})

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for arg in args:
            if isinstance(arg, Deferred):
                return arg.apply(func, args, kwargs or {})
        return func(*real(args), **{name: real(value) for name, value in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "computed":
            raise AttributeError(name)
        return getattr(real(self), name)

    def __mul__(self, other: Any) -> Any:
        return self.apply(operator.mul, (self, other), {})

    def __rmul__(self, other: Any) -> Any:
        return self.apply(operator.mul, (other, self), {})


def real(value: Any) -> Any:
    """`value` with tensors in the place of the deferred values in it."""
    if isinstance(value, Deferred):
        if value.computed is None:
            value.computed = value.compute()
        return value.computed
    return type(value)([real(item) for item in value]) if type(value) in (tuple, list) else value


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(real(self), name)(*real(args))


_BINARY = ("add", "sub", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("imul", "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len", "iter")
for _name in (*(side + name for name in _BINARY for side in ("", "r", "i")), *_OTHERS, "bool", "float", "int"):
    if hasattr(Tensor, f"__{_name}__"):
        setattr(Deferred, f"__{_name}__", _forwarded(f"__{_name}__"))
