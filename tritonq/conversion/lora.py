"""Merge PEFT's adapters into the int8 layers that they wrap, and take them out again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.conversion.finalize import finalize
from tritonq.conversion.notes import UNFUSED, get_note, get_remarks, set_note
from tritonq.conversion.reverse import check_whole
from tritonq.core.errors import InputError
from tritonq.introspect import adapters, offload
from tritonq.introspect.copies import shallow_copy
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.nn.single import SingleLayer
from tritonq.ops.checks import check_module

#: On a wrapper that has merged: the adapters that were merged before, the tensors that the merge has overwritten,
#: and the layer's `_signature` after it.
_BACKUP = "_tritonq_backup"


def merge_lora(model: nn.Module) -> Any:
    """Merge the active adapters into the weights, in place, and return the model without PEFT's wrappers.

    An int8 layer keeps its smoothing, rotation and static scale. The model is a PeftModel, or one into which
    transformers or diffusers has loaded adapters. If a layer cannot be merged, nothing changes.
    """
    check_module("merge_lora", model)
    check_whole(model)
    if not (wrappers := adapters.layers_of(model)):
        raise InputError(f"{type(model).__name__} has no adapter to merge")
    with all_or_nothing(wrappers):
        for wrapper in (wrapper for wrapper in wrappers if set(wrapper.active_adapters) - set(wrapper.merged_adapters)):
            if wraps_int8(wrapper):
                merge(wrapper)
            else:
                wrapper.merge()
    for layer in (wrapper.base_layer for wrapper in wrappers if wraps_int8(wrapper)):
        set_note(layer, get_note(layer)._replace(sqnr=None))
    is_fused = all(UNFUSED not in get_remarks(module) for module in model.modules())
    model = adapters.remove(model)
    for name, layer in int8_layers(model).items():
        layer.set_name(name)
    finalize(model, is_fused)
    return model


def wraps_int8(wrapper: Any) -> bool:
    return bool(int8_layers(wrapper.get_base_layer()))


def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT's `merge`, for a wrapper of an int8 layer. What it overwrites is kept in the CPU's memory for `unmerge`."""
    tensors, merged = _in_float(wrapper, lambda adapted: adapted.merge(*args, **kwargs))
    layer = wrapper.base_layer
    earlier, overwritten = _backup_of(wrapper)
    overwritten = {name: _copy(getattr(layer, name)) for name in tensors} | overwritten
    _write(wrapper, tensors, merged)
    vars(wrapper)[_BACKUP] = earlier, overwritten, _signature(layer)


def unmerge(wrapper: Any) -> None:
    """PEFT's `unmerge`. It puts the very codes back, and subtracts only what was merged before they were made."""
    earlier, overwritten = _backup_of(wrapper)
    _write(wrapper, overwritten, earlier)
    vars(wrapper).pop(_BACKUP, None)
    if earlier:
        _write(wrapper, *_in_float(wrapper, lambda adapted: adapted.unmerge()))


@contextmanager
def all_or_nothing(wrappers: Sequence[Any]) -> Iterator[None]:
    """If the block fails, undo what it has merged in these wrappers, and how it has scaled their adapters."""
    scalings = {wrapper: dict(wrapper.scaling) for wrapper in wrappers if hasattr(wrapper, "scaling")}
    states = {}
    for wrapper in wrappers:
        if wrapper.merged or not wraps_int8(wrapper):  # `unmerge` would not bring these back exactly
            tensors = {name: _copy(tensor) for name, tensor in wrapper.get_base_layer().state_dict().items()}
            states[wrapper] = tensors, list(wrapper.merged_adapters), vars(wrapper).get(_BACKUP)
    try:
        yield
    except BaseException:
        for wrapper in wrappers:
            if wrapper in states:
                tensors, merged, vars(wrapper)[_BACKUP] = states[wrapper]
                _write(wrapper, tensors, merged)
            elif wrapper.merged:
                unmerge(wrapper)
        for wrapper, scaling in scalings.items():
            wrapper.scaling.update(scaling)
        raise


@torch.inference_mode(False)
@torch.no_grad()
def _in_float(wrapper: Any, step: Callable[[Any], None]) -> tuple[dict[str, Tensor], list[str]]:
    """The layer's tensors that `step` changes, and the adapters that are merged after it.

    The step is PEFT's own, and works on a float copy of the layer, so every kind of adapter does.
    """
    layer = _mergeable(wrapper)
    clone, adapted = shallow_copy(layer), shallow_copy(wrapper)
    clone.float_dtype = torch.float32
    clone._parameters["bias"] = None if layer.bias is None else nn.Parameter(layer.bias.to(torch.float32, copy=True))
    clone.to_float()
    before = clone.weight.clone()
    adapted._modules["base_layer"], adapted.merged_adapters = clone, list(wrapper.merged_adapters)
    step(adapted)
    if not all(tensor.isfinite().all() for _, tensor in clone.named_parameters()):
        raise InputError(f"the adapter of {layer.label} holds NaN or infinity")
    tensors = layer.buffers_after_adding(clone.weight - before)
    if layer.bias is not None:
        tensors["bias"] = clone.bias.to(layer.bias.dtype)
    changed = {name: tensor for name, tensor in tensors.items() if not torch.equal(tensor, getattr(layer, name))}
    return changed, adapted.merged_adapters


def _mergeable(wrapper: Any) -> SingleLayer:
    layer, label = wrapper.base_layer, next(iter(int8_layers(wrapper).values())).label
    if not isinstance(layer, SingleLayer) or layer.takes_codes or layer.owner is not None:
        raise InputError(
            f"the adapter of {label} is on no int8 linear layer or convolution with codes of its own; "
            "call tritonq.dequantize, merge, and convert again"
        )
    if offload.is_offloaded(layer) or layer.codes.is_meta:
        raise InputError(f"{label} is offloaded; merge its adapter first, then offload")
    return layer


def _backup_of(wrapper: Any) -> tuple[list[str], dict[str, Tensor]]:
    """The adapters and the tensors to go back to. There are no tensors if the layer has been given other weights."""
    signature = _signature(_mergeable(wrapper))
    if (backup := vars(wrapper).get(_BACKUP)) is not None and wrapper.merged and torch.equal(backup[2], signature):
        return backup[:2]
    return list(wrapper.merged_adapters), {}


def _signature(layer: Int8Layer) -> Tensor:
    return torch.stack([layer.codes.sum(dim=-1, dtype=torch.int32).float(), layer.weight_scale]).cpu()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _write(wrapper: Any, tensors: Mapping[str, Tensor], merged: list[str]) -> None:
    """It writes in place, so that a compiled model and the layers that share one buffer follow."""
    state = wrapper.get_base_layer().state_dict()
    for name, tensor in tensors.items():
        with torch.inference_mode(state[name].is_inference()):
            state[name].copy_(tensor)
    wrapper.merged_adapters[:] = merged
