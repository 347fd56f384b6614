"""Let PEFT adapt an int8 model as it would the float one. Importing this module patches PEFT."""

from collections.abc import Callable
from typing import Any

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from tritonq import legacy
from tritonq.conversion import lora
from tritonq.conversion.float_layers import accept_codes
from tritonq.conversion.reverse import dequantize
from tritonq.core.errors import InputError
from tritonq.nn import Int8Conv1d, Int8Conv2d, Int8Linear
from tritonq.nn.layer import int8_layers
from tritonq.plugins.patching import patch


def _add_adapter(original: Callable, self: Any, config: Any, name: str, target: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT goes by a layer's class. Where ours would mislead it, the layer has another while its adapter is made."""
    layer = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    kind = type(layer)
    if isinstance(layer, Int8Conv1d | Int8Conv2d):  # it makes a convolution's LoRA by calling the class with sizes
        conv = nn.Conv1d if isinstance(layer, Int8Conv1d) else nn.Conv2d
        layer.__class__ = type(kind.__name__, (kind,), {"__new__": lambda _, *args, **kwargs: conv(*args, **kwargs)})
    elif isinstance(layer, Int8Linear) and layer.is_transposed:  # it takes any nn.Linear's weight to be [out, in]
        bases = tuple(Conv1D if base is nn.Linear else base for base in Int8Linear.__bases__)
        layer.__class__ = type("Conv1D", bases, {**vars(Int8Linear), "__repr__": nn.Module.__repr__})
    try:
        original(self, config, name, target, *args, **kwargs)
    finally:
        object.__setattr__(layer, "__class__", kind)


def _copy_to_train(original: Callable, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """PEFT trains a copy of each module in `modules_to_save`, so the copy has to be float."""
    original(wrapper, adapter_name, *args, **kwargs)
    if int8_layers(copy := wrapper.modules_to_save[adapter_name]):
        if int8_layers(dequantize(copy)):
            raise InputError(f"modules_to_save names a {type(copy).__name__}, which has no float form to train")
        copy.requires_grad_(adapter_name in wrapper.active_adapters).apply(accept_codes)


def _merge(original: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    (lora.merge if lora.wraps_int8(wrapper) else original)(wrapper, *args, **kwargs)


def _unmerge(original: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    (lora.unmerge if wrapper.merged and lora.wraps_int8(wrapper) else original)(wrapper, *args, **kwargs)


def _with_subclasses(kind: Any) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


for tuner_class in set(peft.PEFT_TYPE_TO_TUNER_MAPPING.values()):
    patch(tuner_class, "_create_and_replace", _add_adapter)
for wrapper_class in _with_subclasses(BaseTunerLayer) - {BaseTunerLayer}:
    if {"merge", "unmerge"} <= vars(wrapper_class).keys():
        patch(wrapper_class, "merge", _merge)
        patch(wrapper_class, "unmerge", _unmerge)
patch(ModulesToSaveWrapper, "update", _copy_to_train)
patch(peft.tuners.lora.Linear, "__setstate__", lambda old, wrapper, state: legacy.unpickle_adapter(wrapper, old, state))
