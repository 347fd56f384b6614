"""Swap the selected layers for int8 ones. It is the only step of `convert` that changes the model's weights."""

from typing import Any

from torch import nn
from tqdm.auto import tqdm

from tritonq.blocks import int8_cache
from tritonq.calibration.heap import trim
from tritonq.calibration.observe import Site
from tritonq.conversion.calibrating import Calibration
from tritonq.conversion.float_layers import accept_codes
from tritonq.conversion.install import install
from tritonq.conversion.notes import Note, get_remarks, set_note, set_remarks
from tritonq.conversion.options import Options
from tritonq.conversion.patches import leave_float_fast_path
from tritonq.conversion.recipes import Recipe, Recipes
from tritonq.conversion.selection import Layer
from tritonq.core.config import BLOCK
from tritonq.nn import plans
from tritonq.nn.layer import int8_layers
from tritonq.nn.scaling import Scaling, Stored
from tritonq.nn.sharded import ShardedLinear


def replace_layers(model: nn.Module, layers: list[Layer], calibration: Calibration, options: Options) -> None:
    """Replace `layers`, and empty that list on the way so that each float weight is freed at once."""
    for layer in layers:
        if layer.source is None:
            _leave_float(layer, calibration.recipes)
    layers[:] = [layer for layer in reversed(layers) if layer.source is not None]
    if not (layers or int8_layers(model)):
        return
    recipes = _with_defaults(layers, calibration.recipes, options, calibration.unreached)
    leave_float_fast_path(model)
    for module in model.modules():
        plans.forget(module)
    owners: dict[object, Any] = {}
    for _ in tqdm(range(len(layers)), desc="Converting", unit="layer", delay=2):
        _replace(model, layers.pop(), recipes, owners)
        trim()
    if options.calibration is None and calibration.smooths:
        remark = f"smoothed on {' and '.join(calibration.made_up)}; `calibration` takes real data"
        set_remarks(model, dict.fromkeys([*get_remarks(model), remark]))
    if options.kv_cache is not None:
        int8_cache.enable(model)


def _leave_float(layer: Layer, recipes: Recipes) -> None:
    sqnrs = (recipes[site].note.sqnr for part in layer.parts if (site := Site(layer.name, part)) in recipes)
    accept_codes(layer.module)
    set_note(layer.module, Note(layer.reason or "", sqnr=next(sqnrs, None)))


def _with_defaults(layers: list[Layer], calibrated: Recipes, options: Options, unreached: str) -> Recipes:
    """A recipe for every projection. A table that is tied to a head is smoothed as that is."""
    tied = (layer for layer in layers if layer.tie is not None)
    heads = {layer.tie: calibrated[Site(layer.name)] for layer in tied if Site(layer.name) in calibrated}
    recipes = {}
    for layer in layers:
        rotate = options.rotates and not (options.for_compressed_tensors and layer.module.in_features % BLOCK)  # type: ignore[operator]
        default = Recipe(
            Scaling(rotate=rotate, flips=not options.for_compressed_tensors), Note("" if layer.is_table else unreached)
        )
        for site in (Site(layer.name, part) for part in layer.parts):
            recipes[site] = calibrated.get(site, default)
            if (head := heads.get(layer.tie)) is not None:
                recipes[site] = Recipe(head.scaling._replace(block=BLOCK), recipes[site].note)
    return recipes


def _replace(model: nn.Module, layer: Layer, recipes: Recipes, owners: dict[object, Any]) -> None:
    """`owners` has the first replacement of each tie."""
    assert layer.source is not None
    by_part = {part: recipes[Site(layer.name, part)] for part in layer.parts}
    scalings = {part: recipe.scaling for part, recipe in by_part.items()}
    if (owner := owners.get(layer.tie)) is not None:
        stored = Stored(owner.codes[:, : owner.weight_shape()[1]], owner.weight_scale)
        replacement: Any = layer.source.build({"": scalings[""]._replace(stored=stored)})
        replacement.tie_to(owner)
    else:
        with layer.source.loaded():
            replacement = layer.source.build(scalings)
    for part, recipe in by_part.items():
        path = "local" if isinstance(replacement, ShardedLinear) else part
        set_note(replacement.get_submodule(path), recipe.note)
    install(model, layer, replacement)
    if layer.tie is not None:
        owners.setdefault(layer.tie, replacement)
