"""Run a model and record where its tensors go: between the modules that have no children, and the ops outside them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tritonq.calibration.batches import tensors_in
from tritonq.calibration.trial import Example, trial_of
from tritonq.nn.weight import factor_of, flatten, reads_values, writes_to

_ALIASES = (Tensor.data.__get__, Tensor.detach)  # type: ignore[attr-defined]
_MULTIPLY = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)


@dataclass(eq=False)
class Value:
    """A tensor, until something changes it in place."""

    width: int
    producer: "Node | None" = None
    uses: list["Node"] = field(default_factory=list)
    escapes: bool = False  # it outlived the model's call


@dataclass(eq=False)
class Node:
    """A call of a module, or of an op."""

    module: str | None
    callers: tuple[str, ...]  # the modules that were running, outermost first
    inputs: list[Value]
    output: Value | None = None
    is_unary: bool = False  # its one argument was a tensor
    multiplies: bool = False


@dataclass
class Flow:
    """The record of a run. A module with several names appears under its first."""

    nodes: list[Node] = field(default_factory=list)
    read_directly: set[str] = field(default_factory=set)  # layers whose weights are used while they are not running
    written: set[str] = field(default_factory=set)  # layers whose weights change in a way that codes cannot follow

    def calls(self) -> dict[str, list[Node]]:
        by_module: dict[str, list[Node]] = {}
        for node in self.nodes:
            if node.module is not None:
                by_module.setdefault(node.module, []).append(node)
        return by_module


def tied_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that several modules hold."""
    holders = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    return {weight for weight, count in holders.items() if count > 1}


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.flow = Flow()
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._stack: list[str] = []
        self._leaf: Node | None = None  # the one that is running
        self._is_recording = False
        tied = tied_parameters(model)  # these stay in float for the other module that holds them
        # An offloaded layer's weight is a new tensor on each call. Holding the old one keeps its id from being reused.
        self._weights = {
            id(weight): (name, weight)
            for name, layer in layers.items()
            for weight in layer.parameters()
            if weight.dim() > 1 and id(weight) not in tied
        }

    def _value(self, tensor: Tensor, producer: Node | None = None) -> Value:
        reference, value = self._values.get(id(tensor), (None, None))
        if producer is not None or value is None or reference is None or reference() is not tensor:
            value = Value(tensor.size(-1) if tensor.dim() and not tensor.is_nested else 0, producer)
            self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _node(self, module: str | None, inputs: list[Tensor]) -> Node:
        return Node(module, tuple(self._stack), [self._value(tensor) for tensor in inputs])

    def _finish(self, node: Node, out: object) -> None:
        for value in node.inputs:
            value.uses.append(node)
        node.output = self._value(out, node) if isinstance(out, Tensor) else None
        self.flow.nodes.append(node)

    def enter(self, name: str, is_leaf: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_recording = True
        inputs = tensors_in((args, kwargs))
        if self._leaf is None and is_leaf:
            node = self._node(name, inputs)
            node.is_unary = len(args) == len(inputs) == 1 and not kwargs and args[0] is inputs[0]
            self._leaf = node
        self._stack.append(name)
        self._is_recording = False

    def leave(self, module: nn.Module, args: tuple[Any, ...], kwargs: object, out: object) -> None:
        self._is_recording = True
        self._stack.pop()
        if self._leaf is not None and len(self._stack) == len(self._leaf.callers):
            node, self._leaf = self._leaf, None
            if not (node.is_unary and args[0] is out and isinstance(module, nn.Identity | nn.Dropout)):
                self._finish(node, out)
        self._is_recording = False

    def end_of_batch(self) -> None:
        for reference, value in self._values.values():
            value.escapes |= reference() is not None
        self._values.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if self._is_recording:
            return out
        tensors = [value for value in flatten((*args, *kwargs.values())) if isinstance(value, Tensor)]
        read = [tensor for tensor in tensors if reads_values(func, args, tensor)]
        if func in _ALIASES and id(args[0]) in self._weights:  # what is done with the result counts instead
            self._weights[id(out)] = self._weights[id(args[0])][0], out
            return out
        written = writes_to(func, args, kwargs)
        if factor_of(func, args, kwargs) is None:
            for tensor in read:
                name, _ = self._weights.get(id(tensor), (None, None))
                if name is not None and any(tensor is target for target in written):
                    self.flow.written.add(name)
                elif name is not None and name not in self._stack:
                    self.flow.read_directly.add(name)
        if read and self._leaf is None and not (func is F.dropout and not kwargs.get("training", True)):
            node = self._node(None, read)
            node.multiplies = len(read) == len(args) == 2 and not kwargs and func in _MULTIPLY
            self._finish(node, out)
        return out


def trace(
    model: nn.Module, layers: Iterable[str], example: Example, prepare: Callable[[nn.Module], None] = lambda layer: None
) -> Flow | None:
    """Run the example and record the flow. None if the model fails on a made-up input.

    Each of `layers` counts as one call, whatever modules it holds. `prepare` may change their copies.
    """
    try:
        with trial_of(model, example.is_dummy) as trial:
            whole = {name: trial.model.get_submodule(name) for name in layers}
            for layer in whole.values():
                prepare(layer)
            tracer = _Tracer(trial.model, whole)
            for name, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    is_leaf = name in whole or isinstance(module, nn.MultiheadAttention) or not module._modules
                    trial.before(module, tracer.enter, name, is_leaf)
                    trial.after(module, tracer.leave, module)
            for batch in example.batches:
                with tracer:
                    out = trial.run(batch, example.label)
                tracer.end_of_batch()
                del out
            return tracer.flow
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or not example.is_dummy:
            raise
        return None
