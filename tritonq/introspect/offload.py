"""Layers that accelerate has placed on a device or offloaded. It does both by patching their `forward`."""

from collections import UserDict
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

#: What accelerate puts on a module. They are bound to the float layer.
ATTRIBUTES = ("forward", "_old_forward", "_hf_hook")


def _hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def hooks_in(model: nn.Module) -> list[Any]:
    return [vars(module)["_hf_hook"] for module in model.modules() if "_hf_hook" in vars(module)]


def is_offloaded(module: nn.Module) -> bool:
    return getattr(_hook(module), "offload", False)


def has_user_forward(module: nn.Module) -> bool:
    """Whether `forward` is anything but the class's own, within accelerate's hook or left behind by it."""
    forward = vars(module).get("forward" if _hook(module) is None else "_old_forward", module.forward)
    return getattr(forward, "__func__", None) is not type(module).forward or forward.__self__ is not module


def _store(module: nn.Module) -> tuple[Any, list[str]]:
    """The mapping that holds the offloaded weights of `module` which are in memory, and the keys that they have."""
    weights = _hook(module).weights_map
    store, prefix = getattr(weights, "dataset", weights), getattr(weights, "prefix", "")
    return getattr(store, "state_dict", store), [prefix + name for name, _ in module.named_parameters(recurse=False)]


def is_on_disk(module: nn.Module) -> bool:
    """Whether its weights are offloaded to disk, and `convert_from_disk` has not been called on it."""
    if not is_offloaded(module) or _is_fetched(module):
        return False
    store, keys = _store(module)
    return not all(key in store for key in keys)


def convert_from_disk(module: nn.Module, device: torch.device) -> None:
    """Have an offloaded layer compute on `device`, and its replacement stay in the CPU's memory without a hook."""
    vars(_hook(module)).update(execution_device=device, io_same_device=True, tritonq_fetches=True)


class _Reader(UserDict[str, Any]):
    """accelerate's store of offloaded weights, which would map a whole file for each tensor and keep it mapped."""

    def __init__(self, store: Any) -> None:
        self.data, self.state_dict = store, store.state_dict

    def __getitem__(self, key: str) -> Any:
        if key in self.state_dict:
            return self.state_dict[key].clone()  # or a bias could keep a whole file mapped
        place = self.data.index[key]  # type: ignore[attr-defined]
        if place.get("safetensors_file") is None:
            return self.data[key]
        with safetensors.safe_open(place["safetensors_file"], "pt", backend="pread") as file:
            tensor = file.get_tensor(place.get("weight_name", key))
        return tensor.to(getattr(torch, place["dtype"])) if "dtype" in place else tensor


def attach(model: nn.Module, offloaded: Sequence[str], tensors: dict[str, Tensor], paths: Mapping[str, Path]) -> None:
    """Fill `model`, but have the modules that `offloaded` names fetch their parameters for each call.

    A tensor comes from the file that `paths` has for it, or else from `tensors`, which loses it once it is not needed.
    It is cast to the dtype of the model's.
    """
    from accelerate.hooks import attach_align_device_hook
    from accelerate.utils import OffloadedWeightsLoader, set_module_tensor_to_device

    prefixes = tuple(f"{name}." for name in offloaded)
    later = {name for name, _ in model.named_parameters(remove_duplicate=False) if name.startswith(prefixes)}
    now = (tensors.keys() & model.state_dict().keys()) - later
    for name in paths:
        tensors.pop(name, None)
    index = {name: {"safetensors_file": str(path)} for name, path in paths.items()}
    store = OffloadedWeightsLoader(tensors, index=index)
    for name in now:
        set_module_tensor_to_device(model, name, "cpu", _Reader(store)[name], clear_cache=False)
        tensors.pop(name, None)
    for name in offloaded:
        attach_align_device_hook(model.get_submodule(name), "cpu", offload=True, weights_map=store, module_name=name)


def read_without_mapping(model: nn.Module) -> None:
    for weights in (getattr(hook, "weights_map", None) for hook in hooks_in(model)):
        if weights is not None and hasattr(getattr(weights, "dataset", None), "index"):
            weights.dataset = _Reader(weights.dataset)


def _is_fetched(module: nn.Module) -> bool:
    return hasattr(_hook(module), "tritonq_fetches")


def fill_with_zeros(shallow_copy: nn.Module) -> None:
    """Let a shallow copy of an offloaded layer run without its hook, on weights that take no memory."""
    for name in ATTRIBUTES:
        vars(shallow_copy).pop(name)
    for name, weight in list(shallow_copy.named_parameters(recurse=False)):
        shallow_copy._parameters[name] = nn.Parameter(weight.new_zeros((), device="cpu").expand(weight.shape), False)


@contextmanager
def loaded(module: nn.Module) -> Iterator[None]:
    if not (is_offloaded(module) and any(weight.is_meta for weight in module.parameters(recurse=False))):
        yield
        return
    from accelerate.utils import align_module_device

    with align_module_device(module):
        yield


def place_like(module: nn.Module, replacement: nn.Module, layer_type: type[nn.Module]) -> None:
    """Have accelerate treat `replacement` as it did `module`. Offloaded int8 layers wait in the CPU's memory."""
    if (hook := _hook(module)) is None:
        return
    if _is_fetched(module):
        replacement.cpu()
        return
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    for part in replacement.modules():
        offload = hook.offload and isinstance(part, layer_type)
        if offload or part is replacement:
            options = {"io_same_device": hook.io_same_device, "skip_keys": hook.skip_keys}
            new_hook = AlignDevicesHook(hook.execution_device, offload=offload, offload_buffers=True, **options)
            add_hook_to_module(part.to("cpu") if offload else part, new_hook)


def release(module: nn.Module) -> None:
    """Let the float weights of a module that has been replaced be freed at once."""
    if is_offloaded(module):
        store, keys = _store(module)
        if isinstance(store, dict):
            for key in keys:
                store.pop(key, None)
    for name in ATTRIBUTES:  # they refer back to the module
        vars(module).pop(name, None)


def remove_hooks(model: nn.Module, leave: Container[nn.Module] = ()) -> None:
    """Take accelerate's hooks off the modules of `model`, with every weight in memory, but for those in `leave`."""
    from accelerate.hooks import remove_hook_from_module

    for module in (module for module in model.modules() if module not in leave):
        if _is_fetched(module):
            _hook(module).execution_device = "cpu"
        if is_offloaded(module):
            _hook(module).pre_forward(module)
            _hook(module).offload = False
        if "_hf_hook" in vars(module):
            remove_hook_from_module(module)
            del vars(module)["forward"]
    vars(model).pop("hf_device_map", None)
