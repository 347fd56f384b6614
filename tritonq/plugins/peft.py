"""Let PEFT adapt an int8 model as it would the float one. Importing this module patches PEFT."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import peft
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from tritonq import legacy
from tritonq.conversion.float_layers import accept_codes
from tritonq.conversion.reverse import dequantize
from tritonq.core.errors import InputError
from tritonq.nn import Int8Conv1d, Int8Conv2d, Int8Linear
from tritonq.nn.layer import int8_layers


def _add_adapter(self: Any, original: Callable, config: Any, name: str, target: Any, *args: Any, **kwargs: Any) -> None:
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


def _copy_to_train(wrapper: Any, original: Callable, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """PEFT trains a copy of each module in `modules_to_save`, so the copy has to be float."""
    original(wrapper, adapter_name, *args, **kwargs)
    if int8_layers(copy := wrapper.modules_to_save[adapter_name]):
        if int8_layers(dequantize(copy)):
            raise InputError(f"modules_to_save names a {type(copy).__name__}, which has no float form to train")
        copy.requires_grad_(adapter_name in wrapper.active_adapters).apply(accept_codes)


def _patch(owner: type, method: str, replacement: Callable) -> None:
    if hasattr(owner, method):
        setattr(owner, method, partialmethod(replacement, getattr(owner, method)))


for tuner_class in set(peft.PEFT_TYPE_TO_TUNER_MAPPING.values()):
    _patch(tuner_class, "_create_and_replace", _add_adapter)
_patch(ModulesToSaveWrapper, "update", _copy_to_train)
_patch(peft.tuners.lora.Linear, "__setstate__", legacy.unpickle_adapter)
