"""Where a multiplier can move into the module before it, for formats that have no place for one."""

from typing import NamedTuple

import torch
from torch import nn

from tritonq.conversion.dataflow import Flow, Node, Value, tied_parameters


class Fold(NamedTuple):
    """Scaling the outputs of `into` scales the input of `layers`, and nothing else."""

    layers: tuple[str, ...]
    into: str  # a norm; or a linear layer, whose output is only multiplied by something on its way
    offset: float | None  # what the norm adds to its weight; None for a linear layer


def foldable(model: nn.Module, flow: Flow) -> list[Fold]:
    modules, calls = dict(model.named_modules()), flow.calls()
    tied = tied_parameters(model)

    def is_sole(node: Node | None) -> bool:
        """A module that runs once, and shares no parameter."""
        if node is None or node.module is None or not node.is_unary or len(calls[node.module]) != 1:
            return False
        return all(id(weight) not in tied for weight in modules[node.module].parameters())

    def is_linear(node: Node | None) -> bool:
        return is_sole(node) and isinstance(modules[node.module or "" if node else ""], nn.Linear)

    def fold_of(value: Value) -> Fold | None:
        source, layers = value.producer, tuple(use.module or "" for use in value.uses)
        if source is None or value.escapes or not all(map(is_linear, value.uses)):
            return None
        if source.multiplies and source.inputs[0] is not source.inputs[1]:
            for side in source.inputs:
                if side.producer and is_linear(side.producer) and side.uses == [source] and not side.escapes:
                    return Fold(layers, side.producer.module or "", None) if side.width == value.width else None
        if is_sole(source) and (offset := _offset_of(modules[source.module or ""], value.width)) is not None:
            return Fold(layers, source.module or "", offset)
        return None

    inputs = dict.fromkeys(node.inputs[0] for node in flow.nodes if is_linear(node))
    return [fold for fold in map(fold_of, inputs) if fold is not None]


def _offset_of(norm: nn.Module, width: int) -> float | None:
    """What `norm` adds to its weight, if its output is in proportion to that sum. We find out by running it."""
    shapes = {name: parameter.shape for name, parameter in norm.named_parameters()}
    if (
        len([*norm.children(), *norm.buffers()]) > 0
        or set(shapes) - {"bias"} != {"weight"}
        or set(shapes.values()) != {(width,)}
    ):
        return None
    x, weight, bias, factor = torch.rand(4, width, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5

    def output(weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        vectors = {name: vector for name, vector in (("weight", weight), ("bias", bias)) if name in shapes}
        return torch.func.functional_call(norm, vectors, x.expand(1, 2, width).clone())

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            scaled = output(weight, bias) * factor
            outputs = {offset: output((weight + offset) * factor - offset, bias * factor) for offset in (0.0, 1.0)}
    except Exception:  # it is for something else
        return None
    return next((offset for offset, out in outputs.items() if torch.allclose(out, scaled, rtol=1e-4, atol=2e-5)), None)
