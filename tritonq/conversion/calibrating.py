"""All that `convert` learns by running the float model. None of it changes the model."""

from typing import NamedTuple

from torch import nn

from tritonq.blocks import chained_layers
from tritonq.calibration.dummy import TOKEN_IDS, dummy_inputs
from tritonq.calibration.inputs import model_inputs
from tritonq.calibration.maxima import as_maxima, groups_of
from tritonq.calibration.no_data import Run, observe_without_data
from tritonq.calibration.observe import observe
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


def calibrate(model: nn.Module, layers: list[Layer], options: Options) -> Calibration:
    """Work out each layer's recipe. A layer that turns out to need float is marked with the reason."""
    if not sources_of(layers):
        return Calibration({}, "")
    data, maxima = options.calibration, as_maxima(model, options.calibration)
    if maxima is not None and (options.static or options.min_sqnr is not None):
        raise InputError("static scales and min_sqnr need model inputs as `calibration`; maxima are not enough")
    example = None if options.example_inputs is None else Example([options.example_inputs], "example_inputs")
    flow = None if example is None else _traced(model, layers, example)
    sources, groups, sample = sources_of(layers), [], None
    if sources and maxima is not None:
        linears = {name: source for name, source in sources.items() if isinstance(source, LinearSource)}
        widths = {name: source.weights()[""].shape[2] for name, source in linears.items()}
        groups = groups_of(maxima, widths)
    elif sources and data is not None:
        batches = model_inputs(model, data, options.tokenizer, options.field_names)
        with trial_of(model) as trial:
            groups, sample = observe(trial, sources, batches)
    if example is None:
        example = dummy_inputs(model) if sample is None else Example(sample.firsts)
        flow = None if example is None else _traced(model, layers, example)

    unreached = f"not smoothed{', with dynamic scales' if options.static else ''}: calibration never reached it"
    runs: list[Run] = []
    if data is None:
        # Unrotated and unsmoothed is plain W8A8, which any format can hold.
        wanted = options.smooth and (options.rotates or options.for_compressed_tensors)
        runs, unreached = observe_without_data(model, sources, options.example_inputs) if wanted else ([], "")
        groups = [group for run in runs for group in run.groups]
    made_up = tuple(dict.fromkeys(run.example.label for run in runs))

    alpha = 0.5 if maxima is not None and options.strength is None else options.strength
    smoothed: set[frozenset[str]] | None = None if options.smooth else set()
    if options.for_compressed_tensors and options.smooth:
        movable = [] if flow is None else foldable(model, flow)
        smoothed = {frozenset(fold.layers) for fold in movable if set(fold.layers) <= set(sources_of(layers))}
    calibrator = Calibrator(model, sources, groups, alpha, options.rotates, smoothed, options.for_compressed_tensors)
    if sample is not None and not any(is_shard(source.module) for source in sources.values()):  # ranks might disagree
        runs = [Run(model, Example(sample.batches[: len(sample.firsts) + 3]), groups)]
    for run in runs:
        if run.example.label != TOKEN_IDS:  # so few rows could not show a harm, and the trial would triple the time
            calibrator = calibrator.drop_steps_that_raise_error(*run)
    recipes = calibrator.static(sample.batches) if sample is not None and options.static else calibrator.dynamic()
    if sample is not None:
        fed: set[str] = set()
        if options.static and options.fuse and not options.for_compressed_tensors:
            single = {
                layer.module: layer.name for layer in layers if isinstance(layer.source, LinearSource | ConvSource)
            }
            fed = {single[module] for module in chained_layers(model, list(single))}
        recipes = calibrator.measured(recipes, sample.batches, fed)

    sqnrs = {site.layer: recipe.note.sqnr for site, recipe in recipes.items()}
    if options.min_sqnr is not None:
        for layer in layers:
            if layer.source is not None and (sqnr := sqnrs.get(layer.name)) is not None and sqnr < options.min_sqnr:
                layer.keep_float("its SQNR is below `min_sqnr`", by_choice=True)
    return Calibration(recipes, unreached, made_up)


def _traced(model: nn.Module, layers: list[Layer], example: Example) -> Flow | None:
    flow = trace(model, [layer.paths[0] for layer in layers if layer.source is not None], example)
    for layer in layers:
        if flow is not None and layer.paths[0] in flow.written:
            layer.keep_float("the model writes to its weight")
        elif flow is not None and layer.paths[0] in flow.read_directly:
            layer.keep_float("the model computes with its weight directly")
    return flow
