"""Convert a model that is too large to hold in float: its blocks stay on disk, and one layer at a time is fetched."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.dummy import dummy_inputs
from tritonq.conversion import dataflow
from tritonq.conversion.convert import convert
from tritonq.conversion.finalize import Model, finalize
from tritonq.conversion.selection import find_layers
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


def attach_weights(model: nn.Module, tensors: dict[str, Tensor], paths: Mapping[str, Path]) -> None:
    """Load a model that has no weights yet as `places` says, for a library that cannot leave them in their files.

    It takes `tensors` over. Those that `paths` names are read from that safetensors file, when their turn comes.
    """
    offload.attach(model, [name for name, place in places(model).items() if place == "disk"], tensors, paths)


def convert_offloaded(model: Model, device: torch.device, **options: Any) -> Model:
    """`convert` for a model that was loaded with `places`. It computes on `device`, and the result is on the CPU."""
    offload.read_without_mapping(model)
    _leave_only_layers_on_disk(model, device)
    convert(model, **options)
    offload.remove_hooks(model)
    finalize(model, options.get("fuse", True))  # the layers that stay float have lost their hooks
    return model


def _leave_only_layers_on_disk(model: nn.Module, device: torch.device) -> None:
    attentions = (module for module in model.modules() if isinstance(module, nn.MultiheadAttention))
    whole = {part for attention in attentions for part in attention.modules()}  # these read their children's weights
    layers = {layer.module: layer.paths[0] for layer in find_layers(model) if offload.is_offloaded(layer.module)}
    layers = {module: path for module, path in layers.items() if module not in whole}
    offload.remove_hooks(model, leave=layers)
    direct = _read_directly(model, list(layers.values()))
    layers = {module: path for module, path in layers.items() if path not in direct}
    offload.remove_hooks(model, leave=layers)
    for module in layers:
        offload.convert_from_disk(module, device)


def _read_directly(model: nn.Module, paths: list[str]) -> set[str]:
    """The layers whose weight the model computes with, which it cannot do while that is on disk."""
    example = dummy_inputs(model)
    flow = example and dataflow.trace(model, paths, example, offload.fill_with_zeros)
    return flow.read_directly | flow.written if flow else set()
