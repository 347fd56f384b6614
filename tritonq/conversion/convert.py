"""`convert`: check, calibrate, and only then swap."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from tritonq import backends
from tritonq.blocks import int8_cache
from tritonq.calibration.observe import Site
from tritonq.conversion.advice import warn_of_surprises
from tritonq.conversion.calibrating import calibrate, sources_of
from tritonq.conversion.finalize import Model, finalize
from tritonq.conversion.options import Options
from tritonq.conversion.replacing import replace_layers
from tritonq.conversion.selection import Layer, select_layers, settle_selection
from tritonq.introspect.libraries import check_not_pipeline
from tritonq.nn.layer import int8_layers
from tritonq.nn.scaling import check_finite
from tritonq.ops.checks import check_module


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
            Without it, the model is smoothed on made-up token ids or noise, if its inputs can be told.
        activations: "dynamic" gives each token a scale. "static" calibrates one for each layer.
        alpha: SmoothQuant's strength, 0 to 1. "auto" balances root mean squares instead, which suits the rotation.
        rotate: spread outliers with Hadamard blocks, which needs no data.
        include: names or glob patterns of the only layers to convert; a parent's name covers its layers. An output
            head or a tied weight converts only if it matches, so `"*"` converts all that can be.
        exclude: names or glob patterns of layers to keep in float. It wins over `include`.
        min_sqnr: layers whose signal-to-noise ratio on the calibration data is below this many dB stay float.
        fuse: in the blocks that tritonq knows, run each layer in one call with its norm, activation and residual.
        example_inputs: one input (a tensor, a tuple of arguments or a dict of keywords) that shows what the model
            takes, and which weights it uses directly. A model from transformers or diffusers needs none.
        format: what the model is to be saved as. "compressed-tensors" leaves out all that this cannot hold: rotation,
            layers other than nn.Linear, and the multipliers that cannot be folded into the module before them.
            "compressed-tensors-rotated" keeps the rotation of the layers whose input is whole blocks.
        smooth: False smooths no layer, not even on made-up inputs.
        embeddings: also convert the output head and the embedding tables. Tied ones share one copy of their codes.
        tokenizer: for text as `calibration`, or its name. By default it is the one that the model was loaded with.
        text_fields: the fields that hold the text of each record of `calibration`, if they are not the usual ones.
        kv_cache: "int8" keeps a decoder's keys and values in int8, which makes decoding after a long prompt faster.
    """
    options = Options(**{name: value for name, value in locals().items() if name != "model"})
    check_not_pipeline("convert", model)
    check_module("convert", model)
    layers = select_layers(model, include, exclude, options.for_compressed_tensors, embeddings)
    _check_model(model, layers, options)
    calibrated = calibrate(model, layers, options)  # it changes nothing in the model
    layers = settle_selection(model, layers)
    warn_of_surprises(model, layers, calibrated, options)
    replace_layers(model, layers, calibrated, options)
    return finalize(model, fuse) if int8_layers(model) else model


def _check_model(model: nn.Module, layers: list[Layer], options: Options) -> None:
    if options.kv_cache is not None:
        int8_cache.attentions_of(model)
    for name, source in sources_of(layers).items():
        with source.loaded():
            for part, weight in source.weights().items():
                check_finite(f"layer {str(Site(name, part))!r}", weight)
                backends.select(weight.device)  # a wrong TRITONQ_BACKEND raises now, and a slow fallback warns now
