"""All that `convert` learns by running the float model. None of it changes the model."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from tritonq.blocks import chained_layers
from tritonq.calibration.dummy import TOKEN_IDS, dummy_inputs
from tritonq.calibration.inputs import model_inputs
from tritonq.calibration.maxima import as_maxima, groups_of
from tritonq.calibration.no_data import Run, observe_without_data
from tritonq.calibration.observe import Group, observe
from tritonq.calibration.sample import Sample
from tritonq.calibration.source import Source
from tritonq.calibration.trial import Example, trial_of
from tritonq.conversion.dataflow import Flow, trace
from tritonq.conversion.folding import foldable
from tritonq.conversion.options import Options
from tritonq.conversion.recipes import Calibrator, Recipes
from tritonq.conversion.selection import Layer
from tritonq.conversion.sources import ConvSource, LinearSource
from tritonq.core.errors import InputError
from tritonq.introspect.tensor_parallel import is_shard


class Calibration(NamedTuple):
    recipes: Recipes
    unreached: str  # the note for a layer that has no recipe
    made_up: tuple[str, ...] = ()  # the kinds of made-up input that the model ran on

    @property
    def smooths(self) -> bool:
        return any(recipe.scaling.multiplier is not None for recipe in self.recipes.values())


def sources_of(layers: list[Layer]) -> dict[str, Source]:
    return {layer.name: layer.source for layer in layers if layer.source is not None}


class _Statistics(NamedTuple):
    """What the layers read."""

    groups: list[Group]
    unreached: str = ""  # the note for a layer that is in no group
    runs: Sequence[Run] = ()  # on which to try the layers without their rotation or smoothing
    sample: Sample | None = None  # of real inputs
    alpha: float | None = None  # what "auto" means for them
    made_up: tuple[str, ...] = ()


def calibrate(model: nn.Module, layers: list[Layer], options: Options) -> Calibration:
    """Work out each layer's recipe. A layer that turns out to need float is marked with the reason."""
    flow = None
    if options.example_inputs is not None:
        flow = _traced(model, layers, Example([options.example_inputs], "example_inputs"))
    if not (sources := sources_of(layers)):
        return Calibration({}, "")
    seen = _without_data(model, sources, options) if options.calibration is None else _on_data(model, sources, options)
    if options.example_inputs is None:
        flow = _traced(model, layers, dummy_inputs(model) if seen.sample is None else Example(seen.sample.firsts))

    alpha = seen.alpha if options.strength is None else options.strength
    allowed = _may_be_smoothed(model, layers, flow, options)
    calibrator = Calibrator(
        model, sources, seen.groups, alpha, options.rotates, allowed, options.for_compressed_tensors
    )
    for run in seen.runs:
        calibrator = calibrator.drop_steps_that_raise_error(*run)
    if seen.sample is None:
        return Calibration(calibrator.dynamic(), seen.unreached, seen.made_up)
    recipes = calibrator.static(seen.sample.batches) if options.static else calibrator.dynamic()
    recipes = calibrator.measured(recipes, seen.sample.batches, _may_take_codes(model, layers, options))
    if options.min_sqnr is not None:
        _keep_inaccurate_float(layers, recipes, options.min_sqnr)
    return Calibration(recipes, seen.unreached)


def _without_data(model: nn.Module, sources: dict[str, Source], options: Options) -> _Statistics:
    if not (options.smooth and (options.rotates or options.for_compressed_tensors)):
        return _Statistics([])  # with `rotate=False` this is plain W8A8, which any format can hold
    runs, unreached = observe_without_data(model, sources, options.example_inputs)
    groups, labels = [group for run in runs for group in run.groups], dict.fromkeys(run.example.label for run in runs)
    # A few made-up tokens could not show that a step harms a layer, and the trial would triple the time.
    return _Statistics(groups, unreached, [run for run in runs if run.example.label != TOKEN_IDS], made_up=(*labels,))


def _on_data(model: nn.Module, sources: dict[str, Source], options: Options) -> _Statistics:
    unreached = f"not smoothed{', with dynamic scales' if options.static else ''}: calibration never reached it"
    if (maxima := as_maxima(model, options.calibration)) is not None:
        if options.static or options.min_sqnr is not None:
            raise InputError("static scales and min_sqnr need model inputs as `calibration`; maxima are not enough")
        widths = {name: source.depth() for name, source in sources.items() if isinstance(source, LinearSource)}
        return _Statistics(groups_of(maxima, widths), unreached, alpha=0.5)
    batches = model_inputs(model, options.calibration, options.tokenizer, options.field_names)
    with trial_of(model) as trial:
        groups, sample = observe(trial, sources, batches)
    ranks_may_disagree = any(is_shard(source.module) for source in sources.values())
    runs = [] if ranks_may_disagree else [Run(model, Example(sample.batches[: len(sample.firsts) + 3]), groups)]
    return _Statistics(groups, unreached, runs, sample)


def _may_be_smoothed(
    model: nn.Module, layers: list[Layer], flow: Flow | None, options: Options
) -> set[frozenset[str]] | None:
    """The groups of layers that can have a multiplier. None means all."""
    if options.smooth and not options.for_compressed_tensors:
        return None
    folds = foldable(model, flow) if options.smooth and flow is not None else []
    return {frozenset(fold.layers) for fold in folds if set(fold.layers) <= set(sources_of(layers))}


def _may_take_codes(model: nn.Module, layers: list[Layer], options: Options) -> set[str]:
    """The layers to which the layer before them could hand int8."""
    if not options.static or not options.fuse or options.for_compressed_tensors:
        return set()
    single = {layer.module: layer.name for layer in layers if isinstance(layer.source, LinearSource | ConvSource)}
    return {single[module] for module in chained_layers(model, list(single))}


def _keep_inaccurate_float(layers: list[Layer], recipes: Recipes, min_sqnr: float) -> None:
    sqnrs = {site.layer: recipe.note.sqnr for site, recipe in recipes.items()}
    for layer in layers:
        if layer.source is not None and (sqnr := sqnrs.get(layer.name)) is not None and sqnr < min_sqnr:
            layer.keep_float("its SQNR is below `min_sqnr`", by_choice=True)


def _traced(model: nn.Module, layers: list[Layer], example: Example | None) -> Flow | None:
    """Trace the model, and keep float the layers whose weights it uses outside their calls."""
    paths = [layer.paths[0] for layer in layers if layer.source is not None]
    flow = trace(model, paths, example) if paths and example is not None else None
    for layer in layers:
        if flow is not None and layer.paths[0] in flow.written:
            layer.keep_float("the model writes to its weight")
        elif flow is not None and layer.paths[0] in flow.read_directly:
            layer.keep_float("the model computes with its weight directly")
    return flow
