"""Read ComfyUI's int8 files: one safetensors file, in which a JSON object describes each quantized layer.

Their rotation is `R[i][j] = d[i] * H[i][p(j)] * d[j]`, where H is ours, d is `reference.signs`, and p swaps the two
bits of each pair. So d becomes the multiplier, and column j of the codes moves to p(j), times d[j].
"""

import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files
from tritonq.checkpoint.formats.imported import REQUANTIZED, contents_of, requantized
from tritonq.checkpoint.restore import Contents
from tritonq.core import reference
from tritonq.core.config import BLOCK, MIN_SCALE, WIDE_BLOCK
from tritonq.core.errors import CheckpointError, TritonqWarning, reraised
from tritonq.introspect import heads, libraries
from tritonq.introspect.fingerprints import original_class
from tritonq.nn.linear import Int8Linear
from tritonq.nn.scaling import Scaling, Stored

#: The end of the name of the tensor that holds a layer's JSON. The file's metadata may hold it instead.
MARKER = ".comfy_quant"
_METADATA = "_quantization_metadata"
_FORMAT = "int8_tensorwise"
_PREFIX = "model.diffusion_model."

#: A layer's JSON has some 70 bytes.
_MOST_MARKER_BYTES = 1 << 16


class _Layer(NamedTuple):
    codes: Tensor
    scale: Tensor  # one for each row
    group: int  # the channels in a block of its rotation; 1 for none
    runs_in_float: bool


def contents(model: nn.Module, path: Path) -> Contents:
    names = denoiser_names(files.names_in(path))
    entries = _entries(path, names)  # so that another format is refused before the weights are read
    if not entries:
        raise CheckpointError(
            "it has no layer in ComfyUI's int8 format; for a checkpoint of another format, name its folder, "
            "and for a float model, use tritonq.convert"
        )
    tensors = files.read_tensors([path], torch.device("cpu"), names.__contains__)
    tensors = {name.removeprefix(_PREFIX): tensors.pop(name) for name in list(tensors)}
    layers = {name: _take(name, entry, tensors) for name, entry in entries.items()}
    heads.check_no_scales(tensors.keys() - model.state_dict().keys())
    if libraries.is_diffusers_model(model) and not layers.keys() <= dict(model.named_modules()).keys():
        layers, tensors = _renamed(model, layers, tensors)

    modules = dict(model.named_modules())
    heads.check_fit(model, [], [name for name in layers if name not in modules])
    reasons = {name: "float in the checkpoint" for name in modules.keys() - layers if _is_linear(modules[name])}
    scalings, negated = {}, {}
    for name in list(layers):
        layer, shape = layers.pop(name), getattr(getattr(modules[name], "weight", None), "shape", ())
        if layer.codes.shape != shape:
            raise CheckpointError(f"{name}.weight is {list(layer.codes.shape)} there and {list(shape)} here")
        if layer.runs_in_float or not _is_linear(modules[name]):
            tensors[f"{name}.weight"], reasons[name] = _float_weight(layer), "dequantized, as ComfyUI runs it in float"
        elif layer.group == 1:
            scalings[name] = Scaling(rotate=False, stored=Stored(layer.codes, layer.scale))
        elif layer.group in (BLOCK, WIDE_BLOCK):
            scalings[name], negated[name], clamped = _rotated(layer)
            if clamped:
                reasons[name] = f"{clamped} of its codes are one step off, as a code of -128 has no negative"
        else:
            scalings[name], reasons[name] = requantized(_float_weight(layer)), REQUANTIZED
    if changed := [name for name, reason in reasons.items() if reason == REQUANTIZED]:
        warnings.warn(
            f"{len(changed)} layers, such as {changed[0]!r}, were {REQUANTIZED}", TritonqWarning, stacklevel=8
        )
    _cast_like(model, tensors)
    result = contents_of(model, tensors, scalings, reasons)
    for name, rows in negated.items():
        result.tensors[f"{name}.weight_scale"][rows] *= -1
    return result


def _is_linear(module: nn.Module) -> bool:
    return original_class(module) in (nn.Linear, Int8Linear)


def denoiser_names(names: Collection[str]) -> set[str]:
    """A file that has the prefix may also hold text encoders and a VAE."""
    return {name for name in names if name.startswith(_PREFIX)} or set(names)


def _entries(path: Path, names: set[str]) -> dict[str, dict[str, Any]]:
    """The checked JSON of each quantized layer."""
    entries = {}
    listed = files.parse_json(files.metadata_in(path).get(_METADATA, "{}"), f"its {_METADATA}").get("layers", {})
    if not isinstance(listed, dict):
        raise CheckpointError(f"the layers in its {_METADATA} are not an object")
    for name, entry in listed.items():
        if not names.isdisjoint((f"{name}.weight", f"{_PREFIX}{name}.weight")):
            entries[name.removeprefix(_PREFIX)] = entry
    markers = {name for name in names if name.endswith(MARKER)}
    for name, marker in files.read_tensors([path], torch.device("cpu"), markers.__contains__).items():
        if marker.dtype != torch.uint8 or marker.numel() > _MOST_MARKER_BYTES:
            raise CheckpointError(f"{name} is not JSON of at most {_MOST_MARKER_BYTES} bytes")
        entries[name.removeprefix(_PREFIX).removesuffix(MARKER)] = files.parse_json(marker.numpy().tobytes(), name)
    return {name: _checked(name, entry) for name, entry in entries.items()}


def _checked(name: str, entry: object) -> dict[str, Any]:
    if not (isinstance(entry, dict) and isinstance(entry.get("params", {}), dict)):
        raise CheckpointError(f"the description of its layer {name!r} is not an object")
    defaults = {"convrot": False, "convrot_groupsize": WIDE_BLOCK, "full_precision_matrix_mult": False}
    settings = defaults | entry.get("params", {}) | entry
    if (kind := settings.get("format")) != _FORMAT:
        raise CheckpointError(f"its layer {name!r} has the format {kind!r:.60}, and tritonq reads only {_FORMAT!r}")
    for key, default in defaults.items():
        if type(settings[key]) is not type(default):
            expected = "true or false" if isinstance(default, bool) else "an integer"
            raise CheckpointError(f"its layer {name!r} has {settings[key]!r:.60} as {key}, which must be {expected}")
    return settings


def _take(name: str, entry: dict[str, Any], tensors: dict[str, Tensor]) -> _Layer:
    """A layer's tensors, which are removed from `tensors`."""
    codes, scale = tensors.pop(f"{name}.weight", None), tensors.pop(f"{name}.weight_scale", None)
    for unused in (MARKER, ".input_scale"):  # the format's inputs are always dynamic
        tensors.pop(name + unused, None)
    if codes is None or codes.dtype != torch.int8 or codes.dim() != 2:
        raise CheckpointError(f"its layer {name!r} has no int8 matrix as its weight")
    if scale is None or (scale.numel() != 1 and scale.shape not in ((len(codes),), (len(codes), 1))):
        raise CheckpointError(f"its layer {name!r} needs a weight_scale, with one value or one for each row")
    group, width = entry["convrot_groupsize"] if entry["convrot"] else 1, codes.shape[1]
    if entry["convrot"] and not (4 <= group <= width and width % group == 0 and math.log2(group) % 2 == 0):
        raise CheckpointError(
            f"its layer {name!r} has a convrot_groupsize of {group}, which is not a power of 4 that divides {width}"
        )
    scale = scale.float().flatten().expand(len(codes))
    return _Layer(codes, torch.where(scale == 0, MIN_SCALE, scale), group, entry["full_precision_matrix_mult"])


def _renamed(
    model: nn.Module, layers: dict[str, _Layer], tensors: dict[str, Tensor]
) -> tuple[dict[str, _Layer], dict[str, Tensor]]:
    """`layers` and `tensors` as diffusers names and splits them. It empties both.

    diffusers' converters know only float weights. So each int8 weight goes through as a table in which every row holds
    its layer's number and its own, and the result shows where the rows of codes and their scales belong.
    """
    sources = {}
    for number, name in enumerate(list(layers)):
        sources[number] = layers.pop(name)
        rows = torch.arange(len(sources[number].codes), device="cpu")
        tensors[f"{name}.weight"] = torch.stack([torch.full_like(rows, number), rows], dim=1)
    with reraised(CheckpointError, f"diffusers cannot rename its tensors for this {type(model).__name__}"):
        tensors = libraries.plugin_for(model).renamed(model, tensors)
    parts: dict[int, dict[str, Tensor]] = {}
    for key in [key for key, tensor in tensors.items() if key.endswith(".weight") and tensor.dtype == torch.int64]:
        table = tensors.pop(key)
        if table.shape[1:] != (2,) or len(table[:, 0].unique()) != 1:
            raise CheckpointError(f"diffusers makes {key} from more than the rows of one int8 layer")
        parts.setdefault(int(table[0, 0]), {})[key.removesuffix(".weight")] = table[:, 1]
    for number, rows_by_name in parts.items():
        source = sources.pop(number)
        for name, rows in rows_by_name.items():
            layers[name] = source._replace(codes=source.codes[rows], scale=source.scale[rows])
    return layers, tensors


def _in_our_order(matrix: Tensor, group: int) -> Tensor:
    """Move each column j of a block to p(j). p is its own inverse, and leaves d as it is."""
    at, low = torch.arange(matrix.shape[1], device=matrix.device), (group - 1) // 3  # the lower bit of each pair
    return matrix.gather(1, (at - at % group + ((at & low) << 1) + (at >> 1 & low)).expand_as(matrix))


def _signs(layer: _Layer) -> Tensor:
    """d, for groups of any size."""
    signs = torch.ones(1, dtype=torch.int8, device=layer.codes.device)
    while len(signs) < layer.group:
        signs = torch.cat([signs, signs, signs, -signs])
    return signs.repeat(layer.codes.shape[1] // layer.group)


def _rotated(layer: _Layer) -> tuple[Scaling, Tensor, int]:
    """The layer's scaling, the rows whose scales are still to be negated, and the number of codes that are clamped.

    A code of -128 cannot change its sign. So a row that has it where d is -1 is negated as a whole, and its scale with
    it. Only a row that has -128 under both signs of d would need 257 values, and there the fewer of them become 127.
    """
    codes, signs = _in_our_order(layer.codes, layer.group), _signs(layer)
    rows = (codes.amin(dim=1) == -128).nonzero()[:, 0]
    is_lowest = codes[rows] == -128
    is_negated = (is_lowest * signs).sum(dim=1, dtype=torch.int32) < 0
    flips = signs * (1 - 2 * is_negated.to(torch.int8))[:, None]
    clamped = is_lowest & (flips < 0)
    flipped = codes[rows].add_(clamped).mul_(flips)
    codes.mul_(signs)[rows] = flipped
    scaling = Scaling(signs.float(), stored=Stored(codes, layer.scale), block=layer.group)
    return scaling, rows[is_negated], int(clamped.count_nonzero())


def _float_weight(layer: _Layer) -> Tensor:
    weight, signs = layer.codes * layer.scale[:, None], _signs(layer)
    return reference.rotate(_in_our_order(weight, layer.group) * signs, layer.group) * signs


def _cast_like(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """These files mix dtypes, which a model on the meta device would take over and could not run with."""
    for name, wanted in model.state_dict().items():
        if name in tensors and wanted.is_floating_point():
            if not tensors[name].is_floating_point():
                raise CheckpointError(f"{name} is {tensors[name].dtype}, and the file does not say how it is quantized")
            tensors[name] = tensors[name].to(wanted.dtype)
