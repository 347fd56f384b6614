"""Find the BatchNorms that can be folded into the convolution before them. Nothing here changes the model."""

import copy
from collections.abc import Sequence

from torch import nn

from tritonq.conversion.dataflow import Flow, only_use
from tritonq.fusion.owner import is_hooked
from tritonq.nn.batch_norm import FOLDED, affine_of


def folds(model: nn.Module, flow: Flow, convolutions: Sequence[str]) -> dict[str, str]:
    """The eval-mode BatchNorm of each convolution that has one: it alone reads the outputs, and only them."""
    modules, calls, found = dict(model.named_modules()), flow.calls(), {}
    for name in (name for name in convolutions if name in calls):
        readers = [only_use(node.output) for node in calls[name]]
        other = readers[0] and readers[0].module
        if not other or calls[other] != readers or type(norm := modules[other]) not in FOLDED:
            continue
        passed = {path for node in calls[name] if node.output for path in node.output.through}
        watched = any(is_hooked(modules[path]) for path in (name, other, *passed))
        droppers = any(isinstance(modules[path], nn.Dropout) for path in passed)
        fits = norm.running_var is not None and isinstance(norm, nn.BatchNorm2d) == isinstance(modules[name], nn.Conv2d)
        batched = all(node.output and node.output.dims == modules[name].weight.dim() for node in calls[name])  # type: ignore[operator]
        if fits and batched and not (norm.training or watched or droppers) and affine_of(norm).isfinite().all():
            found[name] = other
    return found


def without(flow: Flow, folded: dict[str, str]) -> Flow:
    """The flow once those norms only hand on their input."""
    nodes, calls = {node: copy.copy(node) for node in flow.nodes}, flow.calls()
    values = {value: copy.copy(value) for node in flow.nodes for value in (*node.inputs, node.output) if value}
    for node in nodes.values():
        node.inputs, node.output = [values[value] for value in node.inputs], node.output and values[node.output]
    for value in values.values():
        value.uses, value.producer = [nodes[use] for use in value.uses], value.producer and nodes[value.producer]
    for name, norm in folded.items():
        for first, second in zip(map(nodes.__getitem__, calls[name]), map(nodes.pop, calls[norm]), strict=True):
            assert first.output is not None
            assert second.output is not None
            second.output.through = second.output.through | first.output.through | {norm}
            second.output.is_inspected |= first.output.is_inspected
            first.output, second.output.producer = second.output, first
    return Flow(list(nodes.values()), flow.read_directly)
