"""The launches that a converted model makes, its fusions counted in."""

from typing import Any

from torch import Tensor, nn

from tritonq.blocks import fusions_in
from tritonq.blocks.step import Step
from tritonq.calibration.modes import temporary_eval_mode
from tritonq.calibration.trial import trial_of
from tritonq.nn.conv import is_channels_last
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.tuning_problems import BmmProblem, ConvProblem, ExpertsProblem, Problem, problem_of

#: A layer, its problem, and the rows that it gets if those are known.
_Call = tuple[Int8Layer, Problem, int | None]


def problems_of(model: nn.Module, example_inputs: Any = None) -> list[tuple[Problem, int | None]]:
    """Each with the rows that it gets from `example_inputs`, if there are any."""
    with temporary_eval_mode(model):
        steps = {layer: step for block in fusions_in(model) for step in block.steps for layer in step.members.layers}
    layers = [layer for layer in int8_layers(model).values() if not isinstance(layer, nn.Embedding)]
    calls: list[_Call] = [(layer, problem_of(layer), None) for layer in layers]
    if example_inputs is not None:
        calls = _calls(model, layers, example_inputs)
    return [
        (_fused(problem, steps[layer]) if layer in steps else problem, m)
        for layer, problem, m in calls
        if layer not in steps or layer is steps[layer].members.layers[0]
    ]


def _fused(problem: Problem, step: Step) -> Problem:
    spec, layer = step.spec, problem.layer
    extras = layer.extras._replace(norm=spec.norm, gate=spec.gate, residual=step.members.residual)
    extras = extras._replace(codes_in=spec.x_scale is not None, codes_out=spec.out_scale is not None)
    layer = layer._replace(extras=extras._replace(activation=spec.activation), block=spec.block)
    return problem._replace(layer=layer) if isinstance(problem, ConvProblem) else layer._replace(n=sum(step.sizes))


def _calls(model: nn.Module, layers: list[Int8Layer], batch: Any) -> list[_Call]:
    calls: list[_Call] = []

    def note(layer: Int8Layer, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> None:
        if out.shape.numel():
            calls.append((layer, *_as_called(problem_of(layer), (*args, *kwargs.values())[0], out)))

    with trial_of(model) as trial:
        for layer in layers:
            trial.after(layer, note, layer)
        trial.run(batch, "example_inputs")
    return calls


def _as_called(problem: Problem, x: Tensor, out: Tensor) -> tuple[Problem, int]:
    """The problem with what only a call shows, and its number of rows."""
    if isinstance(problem, ExpertsProblem):
        return problem._replace(top_k=(len(out) // len(x),)), len(x)
    if isinstance(problem, ConvProblem):
        pixels = out.numel() // (problem.layer.n * problem.window.groups)
        return problem._replace(channels_last=is_channels_last(out)), pixels
    return problem, out.shape[2] if isinstance(problem, BmmProblem) else out.shape[:-1].numel()
