"""All that serves only to open what earlier releases stored: pickles, state dicts, checkpoints and tuning tables.

Pickles name classes and functions by their modules. Those that have moved are found by name, and only when asked for.
"""

import functools
import importlib.abc
import importlib.machinery
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

#: The key of our hook in a module's table of hooks for `load_state_dict`.
HOOK_KEY = "tritonq"

#: The attributes of an int8 layer that have been renamed.
LAYER_ATTRIBUTES = {
    "_rotate": "is_rotated",
    "_transposed": "is_transposed",
    "_fingerprint": "input_key",
    "_read_by_model": "is_read_directly",
    "_input_grid": "_static_params",
}


def _moved(module: str, names: str, **renamed: str) -> dict[str, str]:
    return {old: f"tritonq.{module}:{new}" for old, new in ({name: name for name in names.split()} | renamed).items()}


_QUANTIZER = _moved("plugins.transformers_quantizer", "TritonqConfig TritonqQuantizer")
_LAYOUT = _moved("introspect.experts", "Layout")

#: By the module that a pickle names: where each of its names is now.
_PICKLED_NAMES = {
    "checkpoint.companions": _moved("introspect.libraries", "refuse_to_save"),
    "checkpoint.quantizer": _QUANTIZER,
    "config": _moved("core.config", "Window", Grid="QuantParams"),
    "conversion.habits": _moved(
        "conversion.patches", "", _Count="NumParameters", _Parameters="Parameters", _zero_the_padding="zero_the_padding"
    ),
    "conversion.migration": _moved("legacy", "", _absorb_entries="unfold_entries")
    | _moved("conversion.float_layers", "", _dequantize_entries="dequantize_entries"),
    "conversion.reverse": _moved("nn.embedding", "ScaledEmbedding"),
    "fusion": {},
    "fusion.kinds": _moved("legacy", "", Fusion="_Fusion"),
    "fusion.owner": _moved("blocks.block", "", _blank="blank"),
    "integrations": {},
    "integrations.diffusion_quantizer": _moved("plugins.diffusers_quantizer", "Header Quantizer", _Method="Method"),
    "integrations.experts": _LAYOUT,
    "integrations.quantizer": _QUANTIZER,
    "nn.activation": _moved("nn.compat.activation", "ELU Hardswish LeakyReLU PReLU ReLU6 Sigmoid Softmax"),
    "nn.batch_norm": _moved("legacy", "FoldedBatchNorm1d FoldedBatchNorm2d"),
    "nn.bmm": _moved("nn.compat.bmm", "BatchMatMulActivation"),
    "nn.brevitas": _moved("nn.compat.brevitas", "QuantConv2d QuantLinear"),
    "nn.fused_linear": _moved("nn.compat.linear", "CodesLinear LinearLeakyReLU LinearReLU LinearTanh"),
    "nn.routing": _LAYOUT,
}


def _look_up(module: str, name: str) -> Any:
    if name not in (names := _PICKLED_NAMES[module.removeprefix("tritonq.")]):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(names[name])


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Creates stand-ins for the modules that no longer exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_gone = name.startswith("tritonq.") and name.removeprefix("tritonq.") in _PICKLED_NAMES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_gone else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__)


def install() -> None:
    """Call this after the package is imported, so that modules which still exist get no stand-in."""
    sys.meta_path.insert(0, finder := _Finder())
    for name in sys.modules.keys() & {f"tritonq.{module}" for module in _PICKLED_NAMES}:
        finder.exec_module(sys.modules[name])


class _Fusion(tuple):
    """A pickled fusion. Its owner drops it, and is matched again."""

    def __new__(cls, *fields: object) -> "_Fusion":
        return super().__new__(cls, fields)


def drop_fusions(state: dict[str, Any]) -> bool:
    """Remove the fusions from a pickled block's state, and return whether it held any."""
    return bool(state.pop("_tritonq_fusions", None))


def without_fusion_remarks(remarks: Iterable[str], kept: str) -> list[str]:
    """Earlier releases stored what they had not fused. `report` now works that out."""
    return [line for line in remarks if line == kept or not line.startswith(("nothing is fused", "not fused in"))]


def note_fields(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name != "folded"}


#: In tuning tables, the op of a kernel for a group of layers. Its entries serve a matmul that has none.
SHARED_OP = "shared"


def without_parts(epilogue: str) -> str:
    """The steps in the key of such an entry, less the number of layers."""
    return "+".join(step for step in epilogue.split("+") if not step.startswith("parts="))


# A BatchNorm used to be folded into the convolution before it, and then had the buffer `folded`.


def _folded(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that a pickled, folded BatchNorm names. Unpickling turns it into a plain BatchNorm."""

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        self.__class__ = kind
        self.__setstate__(state)
        unfold(self)

    return type(f"Folded{kind.__name__}", (kind,), {"__setstate__": set_state})


FoldedBatchNorm1d, FoldedBatchNorm2d = _folded(nn.BatchNorm1d), _folded(nn.BatchNorm2d)


def accept_folds(model: nn.Module) -> None:
    """Let the model's BatchNorms load a state dict from a release that folded them into their convolutions."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            hooks: Any = norm._load_state_dict_pre_hooks
            hooks[HOOK_KEY] = functools.partial(unfold_entries, norm.eps)


def unfold(norm: Any) -> None:
    """Give a BatchNorm that has the buffer `folded` the statistics of what its convolution now gives."""
    state = {name: tensor for name, tensor in (norm._parameters | norm._buffers).items() if tensor is not None}
    unfold_entries(norm.eps, state, "")
    del norm.folded
    for name, value in state.items():
        if value is not (old := getattr(norm, name)):
            setattr(norm, name, nn.Parameter(value.detach(), old.requires_grad) if name == "weight" else value)
    accept_folds(norm)


def unfold_entries(eps: float, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Change a folded BatchNorm's entries to suit its stored convolution, which gives `gain * y + shift` for `y`."""
    if prefix + "folded" not in state_dict:
        return
    gain, shift = state_dict.pop(prefix + "folded").float()
    gain = torch.where(gain == 0, 1, gain)
    mean, variance, weight = (state_dict.get(prefix + name) for name in ("running_mean", "running_var", "weight"))
    assert mean is not None and variance is not None  # noqa: PT018
    spread = variance.float() + eps
    new_variance = (gain**2 * spread - eps if weight is None else gain**2 * variance).to(variance.dtype)
    state_dict[prefix + "running_mean"] = (shift + gain * mean).to(mean.dtype)
    state_dict[prefix + "running_var"] = new_variance
    if weight is not None:
        new_weight = weight / gain * ((new_variance.float() + eps) / spread).sqrt()
        state_dict[prefix + "weight"] = new_weight.to(weight.dtype)


def unpickle_adapter(wrapper: nn.Module, set_state: Callable[..., None], state: dict[str, Any]) -> None:
    """PEFT's wrappers in older pickles take GPT-2's transposed int8 layers for plain ones."""
    set_state(wrapper, state)
    if "_has_adapter" in vars(wrapper.base_layer):
        for module in (wrapper, *getattr(wrapper, "lora_magnitude_vector", {}).values()):
            module.fan_in_fan_out = True
