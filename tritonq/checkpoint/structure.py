"""Describe a converted model's layers as plain data, and rebuild them from that description."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq import legacy
from tritonq.blocks import int8_cache
from tritonq.conversion.finalize import finalize
from tritonq.conversion.install import install
from tritonq.conversion.notes import UNFUSED, Note, get_note, get_remarks, set_note, set_remarks
from tritonq.conversion.patches import leave_float_fast_path
from tritonq.conversion.selection import Layer
from tritonq.conversion.sources import AttentionSource, Convertible, ConvSource, ExpertsSource, LinearSource
from tritonq.conversion.tables import TableSource
from tritonq.core.config import dtype_name
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import experts, offload
from tritonq.introspect.fingerprints import own_class
from tritonq.nn import Int8Embedding, Int8Experts, MultiheadAttention
from tritonq.nn.layer import OPTIONAL, Int8Layer
from tritonq.nn.linear import is_conv1d
from tritonq.nn.matrix import Int8Matrix
from tritonq.nn.scaling import Scaling
from tritonq.nn.sharded import is_sharded
from tritonq.nn.single import SingleLayer


def _kind(module: nn.Module) -> str | None:
    """The stored kind of an int8 module. None if `convert` does not make it, so the model must have it already."""
    if isinstance(module, SingleLayer) and not module.takes_codes:
        return "linear" if isinstance(module, nn.Linear) else "conv"
    if isinstance(module, Int8Embedding):
        return "embedding"
    if isinstance(module, MultiheadAttention) and "rounding" not in module._modules:
        return "attention"
    return "experts" if isinstance(module, Int8Experts) else None


def structure_of(model: nn.Module) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    structure: dict[str, Any] = {"layers": layers, "buffers": {}, "folded": [], "notes": {}}
    for name, module in model.named_modules():
        if is_sharded(module) or offload.is_offloaded(module):
            how = "sharded over ranks" if is_sharded(module) else "offloaded"
            raise InputError(f"{name!r} is {how}; save the model while it is whole and in memory")
        kind = _kind(module)
        is_projection = name and name.rpartition(".")[0] in layers and kind == "linear"
        if kind is not None and not is_projection:
            layers[name] = {"kind": kind}
            if isinstance(module, Int8Experts):
                layers[name]["transposed"] = module.layout.transposed
            elif isinstance(module, MultiheadAttention):
                layers[name]["int8_attention"] = module.int8_attention
            elif isinstance(module, Int8Embedding):
                layers[name]["factor"] = module.factor
            if isinstance(module, Int8Matrix) and module.owner is not None:
                layers[name]["owner"] = _name_of_owner(model, name, module)
        if isinstance(module, Int8Layer):
            optional = {key: list(module._buffers[key].shape) for key in OPTIONAL if module._buffers[key] is not None}  # type: ignore[union-attr]
            entry = {"dtype": dtype_name(module.float_dtype), "bias": module.bias is not None}
            structure["buffers"][name] = entry | {"shape": list(module.weight_shape()), "optional": optional}
        note = {
            key: value
            for key, value in get_note(module)._asdict().items()
            if key != "peaks" and value not in (None, "")
        }
        if "_tritonq_note" in vars(module):
            structure["notes"][name] = {
                key: value for key, value in note.items() if key != "sqnr" or math.isfinite(value)
            }
    return structure | {"remarks": get_remarks(model)} | ({"kv_cache": "int8"} if int8_cache.is_used_in(model) else {})


def _name_of_owner(model: nn.Module, name: str, layer: Int8Matrix) -> str:
    for path, module in model.named_modules():
        if module is layer.owner:
            return path
    raise InputError(f"{name!r} is tied to an embedding table outside this module; save the whole model")


def meta_like(tensor: Tensor) -> Any:
    """An empty meta tensor of the same shape and dtype."""
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def on_meta(model: nn.Module) -> Any:
    """A copy with its tensors on the meta device. It shares the model's other objects, which may not be copyable."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    memo: dict[int, object] = {id(tensor): meta_like(tensor) for tensor in tensors}
    pending: list[Any] = [model]
    seen = set()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, nn.Module | dict | list | tuple):
            held = vars(item) if isinstance(item, nn.Module) else item
            pending += held.values() if isinstance(held, dict) else held
        elif not (callable(item) or isinstance(item, set) or type(item).__module__.startswith("tritonq.")):
            memo.setdefault(id(item), item)
    return copy.deepcopy(model, memo)


def _module(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise CheckpointError(f"it has the module {name!r}, and {type(model).__name__} has none") from error


def _source(name: str, module: nn.Module, entry: Mapping[str, Any]) -> Convertible:
    kind = entry["kind"]
    if kind == "linear" and (isinstance(module, nn.Linear) or is_conv1d(module)):
        return LinearSource(module)
    if kind == "embedding" and isinstance(module, nn.Embedding):
        return TableSource(module, float(entry["factor"]))
    if kind == "conv" and own_class(module) in (nn.Conv1d, nn.Conv2d):
        return ConvSource(module)
    if kind == "attention" and own_class(module) is nn.MultiheadAttention:
        return AttentionSource(module)
    if kind == "experts":
        for layout in experts.candidates(module):
            if layout.transposed == entry["transposed"]:
                return ExpertsSource(module, layout)
    raise CheckpointError(f"its {name!r} is an int8 {kind} layer, and the model's is a {type(module).__name__}")


def rebuild(model: nn.Module, structure: Mapping[str, Any]) -> None:
    """Put int8 layers of the right shapes, on the meta device, where `structure` has them."""
    paths: dict[int, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        paths.setdefault(id(module), []).append(path)
    for name, entry in structure["layers"].items():
        module = _module(model, name)
        if _kind(module) != entry["kind"]:
            source = _source(name, _weightless(module), entry)
            replacement = source.build(dict.fromkeys(source.weights(), Scaling()))
            install(model, Layer(module, paths[id(module)]), replacement)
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


def _weightless(module: nn.Module) -> nn.Module:
    """A shallow copy of `module` with its weights on the meta device, so that they need no quantizing."""
    shallow_copy = copy.copy(module)
    shallow_copy._parameters = {
        name: meta_like(tensor) if tensor is not None and tensor.dim() > 1 and "bias" not in name else tensor
        for name, tensor in module._parameters.items()
    }
    if isinstance(shallow_copy, nn.MultiheadAttention):
        shallow_copy._modules = {"out_proj": _weightless(shallow_copy.out_proj)}
    return shallow_copy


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
        int8_cache.ask_for_it(model)
    finalize(model, UNFUSED not in structure["remarks"])
