"""The launches that a converted model makes, its fusions counted in."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from tritonq.backends.triton.tiling.problem import ConvProblem, Problem
from tritonq.blocks import fusions_in
from tritonq.blocks.step import Step
from tritonq.calibration.batches import call, temporary_eval_mode
from tritonq.nn.layer import int8_layers


def problems_of(model: nn.Module, example_inputs: Any = None) -> list[tuple[Problem, int | None]]:
    """Each with the rows that it gets from `example_inputs`, if there are any."""
    with temporary_eval_mode(model):
        steps = {layer: step for block in fusions_in(model) for step in block.steps for layer in step.members.layers}
    layers = _products(model)
    calls = (
        [(own, own.tuning_problem(), None) for own in layers]
        if example_inputs is None
        else _calls(model, example_inputs)
    )
    return [
        (_fused(problem, steps[layer]) if layer in steps else problem, m)
        for layer, problem, m in calls
        if layer not in steps or layer is steps[layer].members.layers[0]
    ]


def _products(model: nn.Module) -> list[Any]:
    """An embedding table only looks its rows up."""
    return [layer for layer in int8_layers(model).values() if not isinstance(layer, nn.Embedding)]


def _fused(problem: Any, step: Step) -> Problem:
    spec, layer = step.spec, problem.layer
    codes = {"codes_in": spec.x_scale is not None, "codes_out": spec.out_scale is not None}
    codes["residual"] = step.members.residual
    layer = layer._replace(
        extras=layer.extras._replace(norm=spec.norm, gate=spec.gate, activation=spec.activation, **codes),
        block=spec.block,
    )
    return problem._replace(layer=layer) if isinstance(problem, ConvProblem) else layer._replace(n=sum(step.sizes))


def _calls(model: nn.Module, batch: Any) -> list[tuple[Any, Problem, int | None]]:
    calls: list[tuple[Any, Problem, int | None]] = []

    def note(layer: Any, args: Any, kwargs: Any, out: Any) -> None:
        if out.shape.numel():
            calls.append((layer, *layer.tuning_problem_of_call((*args, *kwargs.values())[0], out)))

    with ExitStack() as stack, temporary_eval_mode(model):
        for layer in _products(model):
            stack.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        call(model, batch, "example_inputs")
    return calls
