"""Describe a converted model's layers as plain data, and rebuild them from that description."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tritonq import legacy
from tritonq.blocks import int8_cache
from tritonq.conversion.finalize import finalize
from tritonq.conversion.install import install
from tritonq.conversion.notes import UNFUSED, Note, get_note, get_remarks, set_note, set_remarks
from tritonq.conversion.patches import leave_float_fast_path
from tritonq.conversion.reverse import check_whole
from tritonq.conversion.selection import Layer
from tritonq.core.config import dtype_name
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect.fingerprints import original_class
from tritonq.nn import Int8Embedding, Int8Experts, Int8Linear, MultiheadAttention
from tritonq.nn.conv import int8_conv_for
from tritonq.nn.layer import OPTIONAL, Int8Layer
from tritonq.nn.replacement import Replacement

_CLASSES: dict[str, type[Replacement]] = {
    "linear": Int8Linear,
    "embedding": Int8Embedding,
    "experts": Int8Experts,
    "attention": MultiheadAttention,
}


def _kind(module: nn.Module) -> str | None:
    return module.stored_kind if isinstance(module, Replacement) else None


def structure_of(model: nn.Module) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    structure: dict[str, Any] = {"layers": layers, "buffers": {}, "folded": [], "notes": {}}
    check_whole(model)
    for name, module in model.named_modules():
        kind = _kind(module)
        is_projection = name and name.rpartition(".")[0] in layers and kind == "linear"
        if kind is not None and not is_projection:
            layers[name] = {"kind": kind} | module.stored_options()
        if isinstance(module, Int8Layer):
            if module.owner is not None:
                layers[name]["owner"] = _name_of_owner(model, name, module)
            optional = {key: list(module._buffers[key].shape) for key in OPTIONAL if module._buffers[key] is not None}  # type: ignore[union-attr]
            entry = {"dtype": dtype_name(module.float_dtype), "bias": module.bias is not None}
            structure["buffers"][name] = entry | {"shape": list(module.weight_shape()), "optional": optional}
        if "_tritonq_note" in vars(module):
            note = get_note(module)._replace(peaks=None)._asdict()
            note["sqnr"] = note["sqnr"] if math.isfinite(note["sqnr"] or 0) else None
            structure["notes"][name] = {key: value for key, value in note.items() if value not in (None, "")}
    return structure | {"remarks": get_remarks(model)} | ({"kv_cache": "int8"} if int8_cache.is_used_in(model) else {})


def _name_of_owner(model: nn.Module, name: str, layer: Int8Layer) -> str:
    for path, module in model.named_modules():
        if module is layer.owner:
            return path
    raise InputError(f"{name!r} is tied to an embedding table outside this module; save the whole model")


def _module(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise CheckpointError(f"it has the module {name!r}, and {type(model).__name__} has none") from error


def _empty(name: str, module: nn.Module, entry: Mapping[str, Any]) -> Replacement:
    kind = int8_conv_for(module) if entry["kind"] == "conv" else _CLASSES.get(entry["kind"])
    is_subclass = entry["kind"] in ("conv", "attention") and not original_class(module).__module__.startswith(
        "torch.nn."
    )
    if kind is not None and not is_subclass:
        with suppress(InputError):
            return kind.empty(module, **entry)
    raise CheckpointError(
        f"its {name!r} is an int8 {entry['kind']} layer, and the model's is a {type(module).__name__}"
    )


def rebuild(model: nn.Module, structure: Mapping[str, Any]) -> None:
    """Put int8 layers of the right shapes, on the meta device, where `structure` has them."""
    paths: dict[int, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(id(module), []).append(path)
    for name, entry in structure["layers"].items():
        module = _module(model, name)
        if _kind(module) != entry["kind"]:
            install(model, Layer(module, paths[id(module)]), _empty(name, module, entry))
        if "int8_attention" in entry:
            vars(_module(model, name))["int8_attention"] = bool(entry["int8_attention"])
    for name, entry in structure["buffers"].items():
        layer = _module(model, name)
        if not isinstance(layer, Int8Layer):
            raise CheckpointError(f"its {name!r} is an int8 layer, and the model's is a {type(layer).__name__}")
        if entry["shape"] != list(layer.weight_shape()):
            raise CheckpointError(
                f"the weight of {name!r} is {entry['shape']} there and {list(layer.weight_shape())} here"
            )
        layer.expect_buffers(entry["optional"], entry["bias"], getattr(torch, entry["dtype"]))
    for name, entry in structure["layers"].items():
        if "owner" in entry:
            _module(model, name).tie_to(_module(model, entry["owner"]))  # type: ignore[operator]
    for name in structure.get("biases", ()):  # that another tool has given a float layer
        weight = _module(model, name).get_parameter("weight")
        _module(model, name).bias = nn.Parameter(weight.new_zeros(len(weight)))
    for name in structure["folded"]:
        if not isinstance(norm := _module(model, name), nn.BatchNorm1d | nn.BatchNorm2d):
            raise CheckpointError(f"its {name!r} is a BatchNorm, and the model's is a {type(norm).__name__}")
        norm.register_buffer("folded", norm.running_var.new_zeros((2, norm.num_features), dtype=torch.float32))  # type: ignore[union-attr]


def finish(model: nn.Module, structure: Mapping[str, Any]) -> None:
    """The last step of a load, once the tensors are in place."""
    for module in model.modules():
        if isinstance(module, Int8Layer):
            module.finish_loading()
    for name in structure["folded"]:
        legacy.unfold(_module(model, name))
    leave_float_fast_path(model)
    for name, note in structure["notes"].items():
        set_note(_module(model, name), Note(**legacy.note_fields(note)))
    set_remarks(model, structure["remarks"])
    if structure.get("kv_cache") == "int8":
        int8_cache.enable(model)
    finalize(model, UNFUSED not in structure["remarks"])
