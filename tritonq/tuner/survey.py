"""The launches that a converted model makes, its fusions counted in."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from tritonq.calibration.batches import call, undisturbed
from tritonq.config import MOST_SHARED
from tritonq.fusion.owner import fusions_of, members_in_force
from tritonq.nn.layer import int8_layers
from tritonq.tuning.problem import ConvProblem, LayerProblem, Problem, SharedProblem


def problems_of(model: nn.Module, example_inputs: Any = None) -> list[tuple[Problem, int | None]]:
    """Each with the rows that it gets from `example_inputs`, if there are any."""
    layers = int8_layers(model).values()
    extras: dict[nn.Module, dict[str, Any]] = {layer: {} for layer in layers}
    groups: dict[nn.Module, list[Any]] = {}
    for owner in model.modules():
        for fusion in fusions_of(owner):
            if (members := members_in_force(owner, fusion)) is None:
                continue
            if fusion.kind == "shared":
                groups |= {member: [] for member in members} | {members[0]: members}
            elif fusion.kind in ("norm", "gate"):
                for member in members[1:]:
                    extras[member][fusion.kind] = fusion.function
            else:
                extras[members[0]] |= {"activation": fusion.function, "codes_out": fusion.kind == "chain"}
                if fusion.kind == "chain":
                    extras[members[-1]]["codes_in"] = True

    calls = (
        [(layer, layer._problem(), None) for layer in layers]
        if example_inputs is None
        else _calls(model, example_inputs)
    )
    return [(fused, m) for layer, problem, m in calls for fused in _fused(problem, extras[layer], groups.get(layer))]


def _fused(problem: Problem, extras: dict[str, Any], group: list[Any] | None) -> Iterator[Problem]:
    layer = problem.layer._replace(extras=problem.layer.extras._replace(**extras))
    if isinstance(problem, ConvProblem):
        yield problem._replace(layer=layer)
    elif not isinstance(problem, LayerProblem):
        yield problem
    elif group is None:
        yield layer
    for start in range(0, len(group or ()), MOST_SHARED):
        part = (group or [])[start : start + MOST_SHARED]
        first = layer._replace(n=part[0].out_features, bias=part[0].bias is not None)
        yield first if len(part) == 1 else SharedProblem(first, tuple(member.out_features for member in part))


def _calls(model: nn.Module, batch: Any) -> list[tuple[Any, Problem, int | None]]:
    calls: list[tuple[Any, Problem, int | None]] = []

    def note(layer: Any, args: Any, kwargs: Any, out: Any) -> None:
        if out.shape.numel():
            calls.append((layer, *layer._problem_of_call((*args, *kwargs.values())[0], out)))

    with ExitStack() as stack, undisturbed(model):
        for layer in int8_layers(model).values():
            stack.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        call(model, batch, "example_inputs")
    return calls
