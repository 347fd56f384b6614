"""The kinds of deferred value, and how int8 layers compute from them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.config import FLOAT_DTYPES, Grid, Prologue
from tritonq.nn.deferred import Deferred, real
from tritonq.nn.linear import Int8Linear
from tritonq.ops.layer import Steps
from tritonq.ops.shared import shared

#: An activation of the epilogue: its name and its parameter.
Activation = tuple[str | None, float]

NO_ACTIVATION: Activation = (None, 0.0)
MULTIPLY = (operator.mul, torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)

_PLAIN = {F.relu: "relu", torch.relu: "relu", F.relu6: "relu6", F.silu: "silu", F.hardswish: "hardswish"}
_PLAIN |= {torch.tanh: "tanh", torch.sigmoid: "sigmoid"}


def activation_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Activation | None:
    """Which activation the call `func(*args, **kwargs)` applies to its first argument, if it is one."""
    if len(args) != 1 or "out" in kwargs:
        return None
    if func is F.gelu:
        return ("gelu_tanh" if kwargs.get("approximate") == "tanh" else "gelu"), 0.0
    if func is F.leaky_relu:
        return "leaky_relu", float(kwargs["negative_slope"])
    if func is F.elu:
        return "elu", float(kwargs["alpha"])
    for known, name in _PLAIN.items():
        if func is known:
            return name, 0.0
    return None


def takes_prologue(layer: Any) -> bool:
    if not isinstance(layer, Int8Linear):
        return False
    return layer._buffers["weight_sum"] is None and layer._buffers["weight_zero_point"] is None


def is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOAT_DTYPES and not x.is_nested and x.dim() > 0


class Prologued(Deferred):
    """The result of a norm or a gate on `x`, which a quantize launch can compute on the way."""

    def __init__(self, x: Tensor, prologue: Prologue, plainly: Callable[[], Tensor]) -> None:
        super().__init__()
        self.x, self.prologue, self.plainly = x, prologue, plainly
        self.shape, self.dtype, self.device, self.ndim = x.shape, x.dtype, x.device, x.dim()

    def compute(self) -> Tensor:
        return self.plainly()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def read_by(self, layer: Any) -> Tensor:
        return run(layer, self)


class Activated(Deferred):
    """`activation(gate)`, which is about to be multiplied."""

    def __init__(self, gate: Tensor, activation: Activation, plainly: Callable[[], Tensor]) -> None:
        super().__init__()
        self.gate, self.activation, self.plainly = gate, activation, plainly

    def compute(self) -> Tensor:
        return self.plainly()

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.computed is None and len(args) == 2 and not kwargs and any(func is known for known in MULTIPLY):
            gate, up = self.gate, real(args[1] if args[0] is self else args[0])
            if is_plain(up) and (up.shape, up.dtype, up.device) == (gate.shape, gate.dtype, gate.device):
                prologue = Prologue(up, gate=self.activation[0], gate_param=self.activation[1])
                return Prologued(gate, prologue, lambda: real(self) * up)
        return super().apply(func, args, kwargs)


class Gate(Deferred):
    """A layer's output, which an activation function is about to make `Activated`."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.computed = value

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gate, activation = real(self), activation_of(func, args, kwargs)
        if activation is None or kwargs.get("inplace"):
            return super().apply(func, args, kwargs)
        return Activated(gate, activation, lambda: func(gate, **kwargs))


class Output(Deferred):
    """The output of `layer` for `x`. An activation goes into its epilogue, and the next layer may take it as codes."""

    def __init__(self, layer: Any, x: Any, feeds: bool, activation: Activation = NO_ACTIVATION) -> None:
        super().__init__()
        self.layer, self.x, self.feeds, self.activation = layer, x, feeds, activation

    def compute(self) -> Tensor:
        return run(self.layer, self.x, self.activation)

    def read_by(self, layer: Any) -> Tensor:
        return run(layer, self)

    def activated(self, activation: Activation, inplace: bool) -> Any:
        """None if it is too late for that."""
        if self.computed is not None or self.activation[0] is not None:
            return None
        result = self if inplace else Output(self.layer, self.x, self.feeds)
        result.activation = activation
        return result if self.feeds else real(result)

    def apply(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        activation = activation_of(func, args, kwargs)
        result = None if activation is None else self.activated(activation, kwargs.get("inplace", False))
        return super().apply(func, args, kwargs) if result is None else result


def run(layer: Any, x: Any, activation: Activation = NO_ACTIVATION, grid: Grid | None = None) -> Tensor:
    """The output of an int8 linear layer or convolution: activated, and as codes if there is a `grid`."""
    out = (None, 0) if grid is None else grid
    pending = isinstance(x, Deferred) and x.computed is None
    if pending and isinstance(x, Output) and (own := layer._codes_grid()) is not None:
        source = x.x
        while isinstance(source, Output | Prologued):
            source = source.x
        dtype = layer._out_dtype(source, layer.codes) if grid is None else torch.int8
        return layer._run(run(x.layer, x.x, x.activation, own), Steps._make((dtype, False, *own, *activation, *out)))
    prologued = pending and isinstance(x, Prologued) and takes_prologue(layer)
    tensor = x.x if prologued else real(x)
    steps = layer._steps(tensor)
    if activation[0] is not None or grid is not None:
        dtype = steps.out_dtype if grid is None else torch.int8
        steps = Steps(dtype, steps.rotate, None, steps.x_zero_point, *activation, *out)
    if not prologued:
        return layer._run(tensor, steps)
    layer._check_features(tensor)
    return shared(tensor, x.prologue, [layer._weights()], steps)[0]


def run_together(layers: Sequence[Any], x: Any) -> list[Tensor]:
    """The outputs of linear layers that quantize their input alike."""
    prologued = isinstance(x, Prologued) and x.computed is None
    tensor, first = x.x if prologued else real(x), layers[0]
    steps = first._steps(tensor)
    first._check_features(tensor)
    return shared(tensor, x.prologue if prologued else Prologue(), [layer._weights() for layer in layers], steps)
