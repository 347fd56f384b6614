"""Convert a model that is too large to hold in float: its blocks stay on disk, and one layer at a time is fetched."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tritonq.conversion.analysis import dataflow
from tritonq.conversion.analysis.example import dummy_inputs
from tritonq.conversion.convert import convert
from tritonq.conversion.finalize import Model, finalize
from tritonq.conversion.selection import find_layers
from tritonq.core.errors import InputError
from tritonq.introspect import offload


def places(module: nn.Module, path: str = "") -> dict[str, str]:
    """A device map with the members of the outermost lists of modules on disk."""
    prefix = f"{path}." if path else ""
    if type(module) is nn.ModuleList:  # a subclass, such as the list of a weight's parametrizations, holds tensors too
        return {prefix + name: "disk" for name, _ in module.named_children()}
    if not any(type(descendant) is nn.ModuleList for descendant in module.modules()):
        return {path: "cpu"}
    device_map = {prefix + name: "cpu" for name in (*module._parameters, *module._buffers)}
    for name, child in module.named_children():
        device_map |= places(child, prefix + name)
    return device_map


def convert_offloaded(model: Model, device: torch.device, **options: Any) -> Model:
    """`convert` for a model that was loaded with `places`. It computes on `device`, and the result is on the CPU."""
    offload.read_without_mapping(model)
    _leave_only_layers_on_disk(model, device)
    convert(model, **options)
    offload.bring_back(model)
    finalize(model, options.get("fuse", True))  # the layers that stay float have lost their hooks
    return model


def _leave_only_layers_on_disk(model: nn.Module, device: torch.device) -> None:
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    whole = {part for attention in attentions for part in attention.modules()}  # these read their children's weights
    layers = {layer.module: layer.paths[0] for layer in find_layers(model) if offload.is_offloaded(layer.module)}
    layers = {module: path for module, path in layers.items() if module not in whole}
    offload.bring_back(model, leave=layers)
    direct = _read_directly(model, list(layers.values()))
    layers = {module: path for module, path in layers.items() if path not in direct}
    offload.bring_back(model, leave=layers)
    for module in layers:
        offload.convert_from_disk(module, device)


def _read_directly(model: nn.Module, paths: list[str]) -> set[str]:
    """The layers whose weight the model computes with, which it cannot do while that is on disk."""
    if (example := dummy_inputs(model)) is None:
        return set()
    with suppress(InputError), example.subject(model) as subject:  # it may want other inputs
        for path in paths:
            offload.fill_with_zeros(subject.get_submodule(path))
        flow = dataflow.trace(subject, paths, example.batches, example.label)
        return flow.read_directly | flow.written
    return set()
