"""The kinds of fusion. Each is plain data that names its members by their paths from the owner."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from tritonq.config import ACTIVATIONS, Prologue
from tritonq.fusion.values import (
    Activated,
    Gate,
    Output,
    Prologued,
    is_plain,
    run,
    run_together,
    takes_prologue,
)
from tritonq.nn.deferred import real
from tritonq.nn.roles import Role, role_of
from tritonq.nn.single import SingleLayer

KINDS = ("shared", "norm", "gate", "activation", "chain")

Roles = list[tuple[nn.Module, Role]]


class Fusion(NamedTuple):
    """
    kind        members                             what happens
    shared      linear layers with one input        one quantize and one matmul
    norm        the norm, then its linear layers    the norm runs in their quantize
    gate        the activation, then the layer      activation(gate) * up runs in the layer's quantize
    activation  the layer, then the activation      the activation runs in the layer's epilogue
    chain       the layer, any activation, the next the next one gets codes

    Where an activation is a function and not a module, it is no member; a gate then starts with the layer before it.
    """

    kind: str
    members: tuple[str, ...]
    through: tuple[str, ...] = ()  # the other modules that a deferred value passes
    function: str | None = None  # the norm, "rms" or "layer", or the activation
    param: float = 0.0  # the norm's epsilon, or the activation's parameter
    offset: float = 0.0  # added to the norm's weight

    def fault(self) -> str | None:
        """What is wrong with one that was read from a file."""
        if self.kind not in KINDS:
            return f"the unknown kind {self.kind!r}"
        functions = {"shared": (None,), "norm": ("rms", "layer"), "chain": (None, *ACTIVATIONS)}
        if self.function not in functions.get(self.kind, ACTIVATIONS):
            return f"the unknown function {self.function!r}"
        for name, number in (("param", self.param), ("offset", self.offset)):
            if not isinstance(number, int | float) or not math.isfinite(number):
                return f"the {name} {number!r}, which is not a finite number"
        return None if len(self.members) >= (1 if self.kind == "activation" else 2) else "too few members"

    def describe(self) -> str:
        names = [path.rpartition(".")[2] if not path[-1].isdigit() else path for path in self.members]
        return {
            "shared": f"{', '.join(names)} share a quantize and a matmul",
            "norm": f"{names[0]} runs in the quantize of {', '.join(names[1:])}",
            "gate": f"{self.function} times up runs in the quantize of {names[-1]}",
            "activation": f"{self.function} runs in the epilogue of {names[0]}",
            "chain": f"{names[0]} hands {names[-1]} int8" + (f", after {self.function}" if self.function else ""),
        }[self.kind]

    def roles(self, members: Sequence[Any]) -> Roles | None:
        """For one call of the owner. None if the members are no longer what the fusion needs."""
        first, last = members[0], members[-1]
        if self.kind == "shared":
            for layer in members:
                if not takes_prologue(layer) or layer._fingerprint != first._fingerprint:
                    return None
            run_shared = _Sharing(members).run
            return [(layer, run_shared) for layer in members]
        if self.kind == "norm":
            for layer in members[1:]:
                if not takes_prologue(layer):
                    return None
            return [(first, self._norm)]
        if self.kind == "gate":
            return (
                [(first, _gate if isinstance(first, SingleLayer) else self._gating)] if takes_prologue(last) else None
            )
        if not isinstance(first, SingleLayer):
            return None
        if self.kind == "chain" and not (isinstance(last, SingleLayer) and last._codes_grid() is not None):
            return None
        between = members[1:-1] if self.kind == "chain" else members[1:]
        return [
            (first, _feeding if self.kind == "chain" else _deferring),
            *[(each, self._activating) for each in between],
        ]

    def _norm(self, norm: Any, x: Any) -> Any:
        x, weight, bias = real(x), _vector(norm, "weight"), _vector(norm, "bias")
        if not is_plain(x) or not (_suits(weight, x) and _suits(bias, x)):
            return norm._own_forward(x)
        prologue = Prologue(None, weight, bias, self.function, self.param, self.offset)
        return Prologued(x, prologue, lambda: norm._own_forward(x))

    def _gating(self, activation: Any, x: Any) -> Any:
        x = real(x)
        if not is_plain(x):
            return activation._own_forward(x)
        return Activated(x, (self.function, self.param), lambda: activation._own_forward(x))

    def _activating(self, activation: Any, x: Any) -> Any:
        inplace = getattr(activation, "inplace", False)
        result = x.activated((self.function, self.param), inplace) if isinstance(x, Output) else None
        return activation._own_forward(real(x)) if result is None else result


def _vector(norm: Any, name: str) -> Any:
    """`getattr(norm, name, None)`, which is slow to find a parameter, and slower to find nothing."""
    if name in norm._parameters:
        return norm._parameters[name]
    return getattr(norm, name) if name in norm.__dict__ or name in norm._buffers or hasattr(type(norm), name) else None


def _suits(vector: Any, x: Any) -> bool:
    """Otherwise the norm's result might have another dtype than its input, or the norm might raise."""
    if vector is None:
        return True
    return (vector.dtype, vector.device, vector.shape) == (x.dtype, x.device, x.shape[-1:]) and vector.is_contiguous()


def _taken(x: Any) -> Any:
    """`x` for a layer that runs later."""
    return x if isinstance(x, Output | Prologued) else real(x)


def _deferring(layer: Any, x: Any) -> Any:
    return Output(layer, _taken(x), False)


def _feeding(layer: Any, x: Any) -> Any:
    return Output(layer, _taken(x), True)


def _gate(layer: Any, x: Any) -> Any:
    """The gate's layer usually shares its input too."""
    sharing = role_of(layer, but=_gate)
    return Gate(run(layer, x) if sharing is None else sharing(layer, x))


class _Sharing:
    """The first member to be called computes for all, and each of the others takes its result once."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = members
        self.x: Any = None
        self.waiting: list[Any] = [None] * len(members)

    def run(self, layer: Any, x: Any) -> Any:
        place = 0
        while self.members[place] is not layer:
            place += 1
        if self.x is not x or self.waiting[place] is None:
            if place:  # this call goes another way than the one that was traced
                return run(layer, x)
            self.x, self.waiting = x, run_together(self.members, x)
        out, self.waiting[place] = self.waiting[place], None
        return out
