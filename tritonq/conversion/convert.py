"""`convert`: check, calibrate, and only then swap."""

import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from torch import nn
from tqdm.auto import tqdm

from tritonq import backends, blocks
from tritonq.blocks import int8_cache
from tritonq.calibration.heap import trim
from tritonq.calibration.observe import Site
from tritonq.conversion.habits import keep_habits, leave_float_fast_path
from tritonq.conversion.install import install
from tritonq.conversion.migration import accept_codes, accept_folds
from tritonq.conversion.notes import NO_DATA, UNFUSED, Note, get_remarks, set_note, set_remarks
from tritonq.conversion.plan import Layer, absorbed, own_matrices, plan, tie_tables
from tritonq.conversion.preparation import Options, prepare, sources_of
from tritonq.conversion.recipes import Recipe, Recipes
from tritonq.conversion.report import fold_numbers
from tritonq.core.config import BLOCK, FORMATS
from tritonq.core.errors import InputError, TritonqWarning
from tritonq.integrations.heads import forget_float_ties
from tritonq.nn import plans
from tritonq.nn.layer import int8_layers
from tritonq.nn.scaling import Scaling, Stored, check_finite
from tritonq.nn.sharded import ShardedLinear
from tritonq.ops.checks import check_module

Model = TypeVar("Model", bound=nn.Module)

#: Called with each converted model, by the parts of the package that build on this one.
afterwards: list[Callable[[nn.Module], None]] = []

#: Layers that we cannot convert earn a warning when they hold this share of the weights. `report` lists them all.
_WARNING_SHARE = 0.05


def convert(
    model: Model,
    *,
    calibration: Iterable[Any] | os.PathLike[str] | None = None,
    activations: Literal["dynamic", "static"] = "dynamic",
    alpha: float | Literal["auto"] = "auto",
    rotate: bool = True,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    min_sqnr: float | None = None,
    fuse: bool = True,
    example_inputs: Any = None,
    format: Literal["tritonq", "compressed-tensors", "compressed-tensors-rotated"] = "tritonq",
    smooth: bool = True,
    embeddings: bool = False,
    tokenizer: Any = None,
    text_fields: str | Iterable[str] | None = None,
    kv_cache: Literal["int8"] | None = None,
) -> Model:
    """Replace the layers of `model` with int8 ones, in place, and return it. `report` tells what happened.

    Bad input raises before anything changes. Layers that are int8 already are left alone, so a second call finishes
    one that was interrupted.

    Args:
        calibration: the data on which every layer is smoothed (SmoothQuant), and its error measured. It is an iterable
            of model inputs (tensors, tuples of arguments or dicts of keywords), of strings or of chats; or a data set,
            or the path of a saved one or of a text, JSON, CSV or Parquet file; or "self", for a causal language model
            to write its own; or SmoothQuant's dict of each layer's channel maxima, or the path of its .pt file.
            Without it, a model that takes token ids is smoothed on made-up ones.
        activations: "dynamic" gives each token a scale. "static" calibrates one for each layer.
        alpha: SmoothQuant's strength, 0 to 1. "auto" balances root mean squares instead, which suits the rotation.
        rotate: spread outliers with Hadamard blocks, which needs no data.
        include: names or glob patterns of the only layers to convert; a parent's name covers its layers. An output
            head or a tied weight converts only if it matches, so `"*"` converts all that can be.
        exclude: names or glob patterns of layers to keep in float. It wins over `include`.
        min_sqnr: layers whose signal-to-noise ratio on the calibration data is below this many dB stay float.
        fuse: in the blocks that tritonq knows, run each layer in one call with its norm, activation and residual.
        example_inputs: one input (a tensor, a tuple of arguments or a dict of keywords) that shows which weights the
            model uses directly. Calibration data serves too, and a transformers model needs neither.
        format: what the model is to be saved as. "compressed-tensors" leaves out all that this cannot hold: rotation,
            layers other than nn.Linear, and the multipliers that cannot be folded into the module before them.
            "compressed-tensors-rotated" keeps the rotation of the layers whose input is whole blocks.
        smooth: False gives no layer a multiplier, and runs no made-up token ids.
        embeddings: also convert the output head and the embedding tables. Tied ones share one copy of their codes.
        tokenizer: for text as `calibration`, or its name. By default it is the one that the model was loaded with.
        text_fields: the fields that hold the text of each record of `calibration`, if they are not the usual ones.
        kv_cache: "int8" keeps a decoder's keys and values in int8, which makes decoding after a long prompt faster.
    """
    flags = {"rotate": rotate, "fuse": fuse, "smooth": smooth, "embeddings": embeddings}
    _check_options(model, calibration, activations, alpha, min_sqnr, flags)
    if format not in FORMATS:
        raise InputError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {format!r}")
    portable = format != "tritonq"
    if portable and embeddings:
        raise InputError(f"{format} cannot hold int8 embedding tables; leave `embeddings` out")
    if kv_cache is not None:
        _check_kv_cache(model, kv_cache, fuse, format)
    rotate, layers = rotate and format != "compressed-tensors", plan(model, include, exclude, portable, embeddings)
    _check_weights(layers)
    strength = None if isinstance(alpha, str) else float(alpha)
    static, fields = activations == "static", _field_names(text_fields, calibration)
    options = Options(
        calibration, static, strength, rotate, min_sqnr, fuse, example_inputs, portable, smooth, tokenizer, fields
    )
    found, unreached = prepare(model, layers, options) if sources_of(layers) else ({}, "")
    if strength is not None and not any(recipe.scaling.multiplier is not None for recipe in found.values()):
        warnings.warn("alpha has no effect without `calibration` and `smooth`", TritonqWarning, stacklevel=2)
    tie_tables(model, layers)
    within = absorbed(layers)
    layers = [layer for layer in layers if id(layer.module) not in within]
    if calibration is not None:
        _warn_of_unreached_layers([layer for layer in layers if not layer.is_table], found, static)
    if kv_cache is None or not int8_layers(model):
        _warn_of_float_layers(model, layers)
    if fuse and (changed := blocks.changed_classes(model)):
        message = f"tritonq does not know the forward of {_brief(changed)} in this version of transformers"
        warnings.warn(f"{message}, so it runs unfused, which is slower", TritonqWarning, stacklevel=2)

    for layer in (layer for layer in layers if layer.source is None):
        _leave_float(layer, found)
    layers = [layer for layer in reversed(layers) if layer.source is not None]
    if layers or int8_layers(model):
        _replace_all(model, layers, _with_defaults(layers, found, options, unreached))
        if calibration is None and any(recipe.scaling.multiplier is not None for recipe in found.values()):
            set_remarks(model, dict.fromkeys([*get_remarks(model), NO_DATA]))
        if kv_cache is not None:
            int8_cache.ask_for_it(model)
        fuse_blocks(model, fuse)
        for step in afterwards:
            step(model)
    return model


def fuse_blocks(model: nn.Module, wanted: bool) -> None:
    """The last step of converting or loading a model."""
    blocks.fuse(model, wanted)
    accept_folds(model)
    forget_float_ties(model)
    keep_habits(model)
    set_remarks(model, [remark for remark in get_remarks(model) if remark != UNFUSED] + [UNFUSED] * (not wanted))
    trim()


def _check_options(
    model: nn.Module,
    calibration: object,
    activations: object,
    alpha: object,
    min_sqnr: object,
    flags: dict[str, Any],
) -> None:
    def is_number(value: object, least: float, most: float) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) <= most

    check_module("convert", model)
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise InputError(f"{name} must be True or False, not {flag!r}")
    if not isinstance(activations, str) or activations not in ("dynamic", "static"):
        raise InputError(f"activations must be 'dynamic' or 'static', not {activations!r}")
    auto = isinstance(alpha, str) and alpha == "auto"
    if not auto and not is_number(alpha, 0, 1):
        raise InputError(f"alpha must be 'auto' or a number from 0 to 1, not {alpha!r}")
    if min_sqnr is not None and not is_number(min_sqnr, -math.inf, math.inf):
        raise InputError(f"min_sqnr must be a number of decibels, not {min_sqnr!r}")
    if calibration is None and (activations == "static" or min_sqnr is not None):
        option = "activations='static'" if activations == "static" else "min_sqnr"
        raise InputError(f"{option} needs `calibration`")


def _field_names(text_fields: Any, calibration: object) -> list[str]:
    if text_fields is None:
        return []
    names = (
        list(text_fields) if isinstance(text_fields, Iterable) and not isinstance(text_fields, str) else [text_fields]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"text_fields must be a name or a list of names, not {text_fields!r}")
    if calibration is None:
        raise InputError("text_fields needs `calibration`")
    return names


def _check_kv_cache(model: nn.Module, kv_cache: object, fuse: bool, format: str) -> None:
    if not isinstance(kv_cache, str) or kv_cache != "int8":
        raise InputError(f"kv_cache must be 'int8' or None, not {kv_cache!r}")
    if not fuse or format != "tritonq":
        raise InputError(f"kv_cache='int8' cannot go with {f'format={format!r}' if fuse else 'fuse=False'}")
    int8_cache.attentions_of(model)


def _check_weights(layers: list[Layer]) -> None:
    for name, source in sources_of(layers).items():
        with source.loaded():
            for part, weight in source.weights().items():
                check_finite(f"layer {str(Site(name, part))!r}", weight)
                backends.select(weight.device)  # a wrong TRITONQ_BACKEND raises now, and a slow fallback warns now


def _leave_float(layer: Layer, found: Recipes) -> None:
    sqnrs = (found[site].note.sqnr for part in layer.parts if (site := Site(layer.name, part)) in found)
    accept_codes(layer.module)
    set_note(layer.module, Note(layer.reason or "", sqnr=next(sqnrs, None)))


def _with_defaults(layers: list[Layer], found: Recipes, options: Options, unreached: str) -> Recipes:
    """A recipe for every projection. A table that is tied to a head is smoothed as that is."""
    heads = {own.tie: found[Site(own.name)] for own in layers if own.tie is not None and Site(own.name) in found}
    recipes = {}
    for layer in layers:
        rotate = options.rotate and not (options.portable and layer.module.in_features % BLOCK)  # type: ignore[operator]
        default = Recipe(Scaling(rotate=rotate), Note("" if layer.is_table else unreached))
        for site in (Site(layer.name, part) for part in layer.parts):
            recipes[site] = found.get(site, default)
            if (head := heads.get(layer.tie)) is not None:
                recipes[site] = Recipe(head.scaling._replace(block=BLOCK), recipes[site].note)
    return recipes


def _replace_all(model: nn.Module, layers: list[Layer], recipes: Recipes) -> None:
    """It empties `layers`, which has the last references to them, so that each float weight is freed as it goes."""
    leave_float_fast_path(model)
    for module in model.modules():
        plans.forget(module)
    owners: dict[object, Any] = {}
    for _ in tqdm(range(len(layers)), desc="Converting", unit="layer", delay=2):
        _replace(model, layers.pop(), recipes, owners)
        trim()


def _replace(model: nn.Module, layer: Layer, recipes: Recipes, owners: dict[object, Any]) -> None:
    """`owners` has the first replacement of each tie."""
    assert layer.source is not None
    own = {part: recipes[Site(layer.name, part)] for part in layer.parts}
    scalings = {part: recipe.scaling for part, recipe in own.items()}
    if (owner := owners.get(layer.tie)) is not None:
        stored = Stored(owner.codes[:, : owner.weight_shape()[1]], owner.weight_scale)
        replacement: Any = layer.source.build({"": scalings[""]._replace(stored=stored)})
        replacement.tie_to(owner)
    else:
        with layer.source.loaded():
            replacement = layer.source.build(scalings)
    for part, recipe in own.items():
        set_note(
            replacement.get_submodule("local" if isinstance(replacement, ShardedLinear) else part),
            recipe.note,
        )
    install(model, layer, replacement)
    if layer.tie is not None:
        owners.setdefault(layer.tie, replacement)


def _warn_of_unreached_layers(layers: list[Layer], found: Recipes, static: bool) -> None:
    reached = {site.layer for site in found}
    if unreached := [name for name in sources_of(layers) if name not in reached]:
        message = f"calibration never reached {_brief(unreached)}; converting without smoothing"
        warnings.warn(message + " or static scales" * static, TritonqWarning, stacklevel=3)


def _warn_of_float_layers(model: nn.Module, layers: list[Layer]) -> None:
    def weights(layers: list[Layer]) -> int:
        return sum(matrix.numel() for layer in layers for matrix in own_matrices(layer.module))

    def with_reasons(layers: list[Layer]) -> str:
        return _brief([f"{layer.name} ({layer.reason})" for layer in layers])

    kept = [layer for layer in layers if layer.source is None]
    declined = sorted((layer for layer in kept if not layer.by_choice), key=lambda layer: -weights([layer]))
    if len(kept) == len(layers):
        cause = with_reasons(kept) if kept else "it has no float linear layer or convolution"
        warnings.warn(f"nothing to convert in {type(model).__name__}: {cause}", TritonqWarning, stacklevel=3)
    elif (share := weights(declined) / max(weights(layers), 1)) >= _WARNING_SHARE:
        message = f"{share:.0%} of the weights cannot be converted and stay float: {with_reasons(declined)}"
        warnings.warn(message, TritonqWarning, stacklevel=3)


def _brief(items: list[str]) -> str:
    distinct = items if len(items) <= 3 else list(dict.fromkeys(map(fold_numbers, items)))
    return ", ".join(distinct[:3]) + (" and more; see tritonq.report" if len(distinct) > 3 else "")
