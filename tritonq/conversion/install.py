"""Put a replacement where a float layer was."""

from torch import nn

from tritonq import legacy
from tritonq.conversion import parallel
from tritonq.conversion.selection import Layer
from tritonq.conversion.sources import LinearSource
from tritonq.introspect import offload, tensor_parallel
from tritonq.nn.layer import Int8Layer


def install(model: nn.Module, layer: Layer, replacement: nn.Module) -> None:
    """Replace `layer`. The model changes only in the last step, which an interruption does not leave half done."""
    module = layer.module
    for part, child in replacement.named_modules():
        if isinstance(child, Int8Layer):
            child.set_name(".".join(filter(None, (layer.name, part))))
    for key, value in vars(module).items():
        # The hook tables themselves move over, so that the handles to them still work. So do the owner's attributes.
        if key not in (*offload.ATTRIBUTES, "_compiled_call_impl") and ("hook" in key or key not in vars(replacement)):
            vars(replacement)[key] = value
    if isinstance(layer.source, LinearSource):  # a hook may have moved the bias, even during calibration
        replacement._parameters |= {
            key: parameter for key, parameter in module._parameters.items() if key not in ("weight", "bias")
        }
    replacement._load_state_dict_pre_hooks.pop(legacy.HOOK_KEY, None)  # type: ignore[call-overload]
    if module is model or (layer.source is not None and layer.source.in_place):  # it changes class
        original, patch = object.__new__(type(module)), vars(module).get("forward")
        original.__dict__ = module.__dict__
        if isinstance(layer.source, parallel.ShardedSource) and patch is not None:
            vars(replacement)["forward"] = patch
        module.__dict__, module.__class__ = replacement.__dict__, type(replacement)
        tensor_parallel.rebind(module)
        offload.place_like(original, module, Int8Layer)
        return
    offload.place_like(module, replacement, Int8Layer)
    try:
        _swap(model, layer, replacement)
    except KeyboardInterrupt:
        _swap(model, layer, replacement)  # a layer with several names must stay one
        raise
    offload.release(module)


def _swap(model: nn.Module, layer: Layer, replacement: nn.Module) -> None:
    for path in layer.paths:
        parent, _, name = path.rpartition(".")
        model.get_submodule(parent)._modules[name] = replacement
        steps = path.split(".")
        for depth in range(len(steps)):
            _swap_in_lists(model.get_submodule(".".join(steps[:depth])), layer.module, replacement)


def _swap_in_lists(holder: nn.Module, module: nn.Module, replacement: nn.Module) -> None:
    """Some models, such as MaskFormer, also keep their layers in a plain list, and call them through that."""
    for name, held in list(vars(holder).items()):
        if type(held) in (list, tuple) and any(item is module for item in held):
            items = [replacement if item is module else item for item in held]
            if isinstance(held, list):
                held[:] = items
            else:
                vars(holder)[name] = tuple(items)
