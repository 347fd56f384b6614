"""Find in a model's dataflow what can be fused. Nothing here changes the model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from tritonq.config import MOST_SHARED
from tritonq.conversion import probing
from tritonq.conversion.dataflow import Flow, Node, Value, only_use
from tritonq.fusion.kinds import Fusion
from tritonq.fusion.owner import is_hooked
from tritonq.fusion.values import Activation, takes_prologue


def _near(readers: list[Node]) -> list[list[Node]]:
    """Every block of a decoder reads the encoder's output. Only those of one block are worth computing together."""
    if len(readers) <= 2 * MOST_SHARED:
        return [readers]
    return [list(part) for _, part in itertools.groupby(readers, lambda reader: reader.callers)]


class Patterns:
    """`is_layer` tells which modules are, or are about to be, int8 linear layers or convolutions."""

    def __init__(self, model: nn.Module, flow: Flow, is_layer: Callable[[str], bool]) -> None:
        self._modules, self._flow, self._is_layer_name = dict(model.named_modules()), flow, is_layer
        self._activations: dict[str, Activation | None] = {}

    def _is_layer(self, node: Node | None) -> bool:
        return node is not None and node.module is not None and node.is_unary and self._is_layer_name(node.module)

    def _is_linear(self, node: Node | None) -> bool:
        return self._is_layer(node) and takes_prologue(self._modules[node.module or "" if node else ""])

    def _probed(self, node: Node | None) -> nn.Module | None:
        """The module, if it may be run on a probe."""
        module = None if node is None or node.module is None or not node.is_unary else self._modules[node.module]
        return None if module is None or is_hooked(module) else module

    def _activation(self, node: Node | None) -> Activation | None:
        if node is None or node.module is None:
            return None if node is None else node.activation
        if node.module not in self._activations:
            module = self._probed(node)
            self._activations[node.module] = None if module is None else probing.activation_in(module)
        return self._activations[node.module]

    def _after(self, layer: Node) -> tuple[Node | None, Node | None]:
        """The activation that alone reads the layer's output, and the layer that alone reads what comes of that."""

        def reader(node: Node) -> Node | None:
            return None if node.output is None or node.output.is_inspected else only_use(node.output)

        first = reader(layer)
        activation = first if self._activation(first) else None
        following = first if activation is None else reader(activation)
        return activation, following if self._is_layer(following) else None

    def chains(self) -> set[str]:
        """The layers that could get all of their input as codes from the layer before."""
        fed = [self._after(node)[1] for node in self._flow.nodes if self._is_layer(node)]
        followers = {id(node) for node in fed if node is not None}
        return {name for name, nodes in self._flow.calls().items() if all(id(node) in followers for node in nodes)}

    def fusions(self) -> dict[str, list[Fusion]]:
        """By the name of their owner, in a converted model."""
        found: dict[str, dict[Fusion, None]] = {}
        for match in self._matches():
            if (placed := self._placed(match)) is not None:
                found.setdefault(placed[0], {})[placed[1]] = None
        return {owner: list(fusions) for owner, fusions in found.items()}

    def _matches(self) -> Iterator["_Match"]:
        layers = [node for node in self._flow.nodes if self._is_layer(node)]
        sharing: set[Node] = set()
        for value in dict.fromkeys(node.inputs[0] for node in layers):
            groups: dict[object, dict[str | None, Node]] = {}
            for use in filter(self._is_linear, value.uses):
                groups.setdefault(self._modules[use.module or ""]._fingerprint, {}).setdefault(use.module, use)
            for group in (part for alike in groups.values() for part in _near(list(alike.values())) if len(part) > 1):
                sharing.update(group)
                yield _Match("shared", group, [])
            if len(groups) == 1 and len(value.uses) == len(*groups.values()) and not value.escapes:
                yield from self._prologues(value)
        gated = {node for layer in layers for match in self._gates(layer.inputs[0]) for node in match.absorbed}
        for layer in (layer for layer in layers if layer not in sharing):
            activation, following = self._after(layer)
            steps = [layer] if activation is None else [layer, activation]
            function = self._activation(activation) or (None, 0.0)
            values = [node.output for node in steps if node.output is not None]
            if following is not None and self._modules[following.module or ""]._codes_grid() is not None:  # type: ignore[operator]
                yield _Match("chain", [*steps, following], values, *function)
            elif activation is not None and activation not in gated:
                yield _Match("activation", steps, values[:1], *function)

    def _prologues(self, value: Value) -> Iterator["_Match"]:
        module, source = self._probed(value.producer), value.producer
        if module is not None and source is not None and source.inputs[0].dtype == value.dtype:
            if (norm := probing.norm_in(module, value.width)) is not None:
                yield _Match("norm", [source, *value.uses], [value], norm.norm, norm.eps, norm.offset)
        yield from self._gates(value)

    def _gates(self, value: Value) -> Iterator["_Match"]:
        product = value.producer
        if product is None or not product.multiplies or not self._is_linear(only_use(value)):
            return
        for side in product.inputs:
            activation = side.producer
            if activation and (function := self._activation(activation)) and only_use(side) and not side.is_inspected:
                gate = activation.inputs[0]
                if activation.module is not None and not getattr(self._modules[activation.module], "inplace", False):
                    yield _Match("gate", [activation, value.uses[0]], [side, value], *function, 0.0, [activation])
                elif activation.module is None and gate.producer and self._is_layer(gate.producer) and only_use(gate):
                    steps = [gate.producer, activation, value.uses[0]]
                    yield _Match("gate", steps, [gate, side, value], *function, 0.0, [activation])
                return

    def _placed(self, match: "_Match") -> tuple[str, Fusion] | None:
        """With the name of its owner. None if there is none, or a module on the way is hooked."""
        names = [node.module for node in match.nodes if node.module is not None]
        through = {name for value in match.values for name in value.through} - set(names)
        levels = zip(*(node.callers for node in match.nodes), strict=False)
        callers = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
        through -= set(callers)
        for owner in reversed(callers):
            prefix = f"{owner}." if owner else ""
            if all(name.startswith(prefix) for name in (*names, *through)):
                paths = (tuple(name.removeprefix(prefix) for name in part) for part in (names, sorted(through)))
                fusion = Fusion._make((match.kind, *paths, match.function, match.param, match.offset))
                hooked = any(is_hooked(self._modules[name]) for name in (*names, *through))
                return None if hooked or "_hf_hook" in vars(self._modules[owner]) else (owner, fusion)
        return None


class _Match(NamedTuple):
    kind: str
    nodes: list[Node]
    values: list[Value]  # that are deferred
    function: str | None = None
    param: float = 0.0
    offset: float = 0.0
    absorbed: Sequence[Node] = ()
