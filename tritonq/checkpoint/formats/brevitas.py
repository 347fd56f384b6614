"""Read a Brevitas export: quant_params.json beside params.safetensors."""

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tritonq.checkpoint.formats.imported import contents_of
from tritonq.checkpoint.restore import Contents
from tritonq.core.errors import CheckpointError, InputError, TritonqWarning
from tritonq.introspect.fingerprints import original_class
from tritonq.nn.compat.brevitas import multiplier_of, scaling_of

#: The export of SDXL has 87 MB.
MOST_BYTES = 512 << 20

_STACKED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_kv": ("to_k", "to_v")}


def entries_in(path: Path) -> Path | None:
    """The JSON file that `path` is, or that the folder holds."""
    if path.is_file():
        return path if "quant_param" in path.name and path.suffix == ".json" else None
    paths = sorted(path.glob("*quant_param*.json"))
    if len(paths) > 1:
        raise CheckpointError(f"{path} holds several exports; name one, such as {paths[0]}")
    return paths[0] if paths else None


def weights_beside(entries: Path) -> Path:
    matching = entries.with_name(entries.name.partition("quant_param")[0] + "params.safetensors")
    return matching if matching.exists() else entries.with_name("params.safetensors")


def contents(model: nn.Module, entries: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    modules = dict(model.named_modules())
    for name in [name for name in entries if name.rpartition(".")[2] in _STACKED and name not in modules]:
        _unstack(name, modules, entries, tensors)
    scalings, reasons, remarks = {}, {}, []
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise CheckpointError(f"its entry {name!r} is not an object")
        if entry and all(key.startswith("act_") for key in entry):
            remarks.append(f"{name}: this activation quantizer is not applied, so attention stays float")
            continue
        module, weight = modules.get(name), tensors.get(f"{name}.weight")
        if module is None or original_class(module) not in (nn.Linear, nn.Conv1d, nn.Conv2d):
            cause = "the model has no plain linear layer or convolution there"
            raise CheckpointError(f"it has an entry {name!r}, and {cause}")
        if weight is None or weight.shape != module.weight.shape:  # type: ignore[union-attr]
            raise CheckpointError(f"it has no {name}.weight of shape {list(module.weight.shape)}")  # type: ignore[arg-type]
        groups = getattr(module, "groups", 1)
        try:
            if (reason := _why_float(entry)) is None:
                scalings[name] = scaling_of(entry, tensors.pop(f"{name}.weight"), groups * weight.shape[1])
                continue
            multiplier = multiplier_of(entry, groups * weight.shape[1], weight.dim() > 2)
        except InputError as error:
            raise CheckpointError(f"in its entry {name!r}, {error}") from error
        reasons[name] = reason
        if "weight_scale" in entry or "input_scale" in entry:
            remarks.append(f"{name} stays float: {reason}")
        if multiplier is not None:  # the stored weight is smoothed, so this gives back the original
            factors = multiplier.to(weight.device).view(groups, 1, -1, *[1] * (weight.dim() - 2))
            tensors[f"{name}.weight"] = (weight.unflatten(0, (groups, -1)) * factors).flatten(0, 1).to(weight.dtype)
    result = contents_of(model, tensors, scalings, reasons)
    result.structure["remarks"] = remarks
    result.structure["biases"] = [name for name in reasons if f"{name}.bias" in tensors and modules[name].bias is None]
    if remarks:
        message = f"{len(remarks)} entries cannot be honoured, such as {remarks[0]}; see tritonq.report"
        warnings.warn(message, TritonqWarning, stacklevel=8)
    return result


def _why_float(entry: dict[str, Any]) -> str | None:
    if "float8" in str(entry.get("input_zp_dtype")) or "float8" in str(entry.get("weight_zp_dtype")):
        return "its entry is FP8"
    if "output_scale" in entry:
        return "its entry has an output quantizer"
    if not any(key.startswith(("weight_", "input_")) for key in entry):
        return "its entry has a multiplier only"
    return None if any(key.startswith("input_") for key in entry) else "its entry quantizes only the weight"


def _unstack(name: str, modules: dict[str, Any], entries: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Split the entry and tensors of a stacked projection, if the model has separate ones."""
    parent, _, last = name.rpartition(".")
    members = [f"{parent}.{part}".lstrip(".") for part in _STACKED[last]]
    if not all(isinstance(modules.get(member), nn.Linear) for member in members):
        return
    entry, sizes = entries.pop(name), [modules[member].out_features for member in members]
    for kind in (kind for kind in ("weight", "bias") if f"{name}.{kind}" in tensors):
        if len(stacked := tensors.pop(f"{name}.{kind}")) != sum(sizes):
            raise CheckpointError(f"{name}.{kind} has {len(stacked)} rows, and {', '.join(members)} have {sum(sizes)}")
        for member, part in zip(members, stacked.split(sizes), strict=True):
            tensors[f"{member}.{kind}"] = part.clone()
    for number, member in enumerate(members):
        entries[member], start = dict(entry), sum(sizes[:number])
        for key in (key for key in ("weight_scale", "weight_zp") if key in entry):
            per_row = isinstance(entry[key], list) and len(entry[key]) == sum(sizes)
            share = entry[key][start : start + sizes[number]] if per_row else entry[key]
            entries[member] |= {key: share, f"{key}_shape": [sizes[number], 1]}
