"""transformers' `from_pretrained` and `save_pretrained` for converted models. Importing this registers them."""

import copy
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritonq.checkpoint import files, native, shards, structure
from tritonq.checkpoint.building import check_sizes
from tritonq.checkpoint.header import FORMAT, NOTE
from tritonq.checkpoint.restore import TRANSIENT, named
from tritonq.conversion.reverse import dequantize
from tritonq.core.config import dtype_name
from tritonq.nn.layer import int8_layers
from tritonq.plugins.options import LoadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


class TritonqConfig(LoadOptions, QuantizationConfigMixin):
    """For `quantization_config=` of transformers and diffusers: convert a float model as it loads.

    It takes the keywords of `tritonq.convert`. The float weights are fetched one layer at a time, and quantized on
    `device`, by default the first of `device_map`. Those that transformers has to rearrange pass through `temp_dir`.
    """


class TritonqQuantizer(HfQuantizer):
    """It reads a checkpoint of ours, or hands a float one to `on_load`."""

    quantization_config: Any
    _conversion: Any = None
    is_trainable = is_compileable = True

    def update_device_map(self, device_map: Any) -> Any:
        return device_map if self.pre_quantized else copy.copy(device_map or {"": "cpu"})

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """transformers calls it again once it has turned "auto" into a map."""
        if self._conversion is not None and isinstance(device_map, dict):
            self._conversion.take_over(device_map)

    def param_needs_quantization(self, model: "PreTrainedModel", param_name: str, **_: Any) -> bool:
        return self._conversion is not None and self._conversion.is_on_disk(param_name)

    def param_element_size(self, model: "PreTrainedModel", param_name: str, param: torch.Tensor) -> float:
        return 1 if param.dim() > 1 and self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._conversion

    def update_attn_implementation(self, config: "PreTrainedConfig") -> "PreTrainedConfig":
        """The last call before transformers looks for the weights, so it replaces NOTE with the index's name."""
        settings = vars(config).items()
        check_sizes({key: vars(value) if key in config.sub_configs and value else value for key, value in settings})
        if getattr(config, "transformers_weights", None) == NOTE:
            config.transformers_weights = files.INDEX
        return config

    update_tp_plan = update_attn_implementation  # earlier versions of transformers make this call last

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **context: Any) -> None:
        paths = [Path(path) for path in context.get("checkpoint_files") or ()]
        if self.pre_quantized:
            self._rebuild(model, paths)
        else:
            from tritonq.plugins.on_load import Conversion  # it needs accelerate

            self._conversion = Conversion(model, paths, vars(self.quantization_config))
            self.validate_environment(context.get("device_map"))

    def _rebuild(self, model: "PreTrainedModel", paths: list[Path]) -> None:
        with named(paths[0].parent if paths else Path("the checkpoint")):
            description = shards.description_in(paths, vars(self.quantization_config))
            files.check_tensors(paths)
            _take_dtypes(model, description["structure"])
            self._stored = native.make_empty_layers(model, paths, description)
        state = model.state_dict()
        # A converted head is tied no longer, and the user may have tied what the config does not.
        pairs = (getattr(model, "all_tied_weights_keys", {}) | self._stored["aliases"]).items()
        model.all_tied_weights_keys = {
            target: source for target, source in pairs if target in state and source in state
        }
        ignored = model._keys_to_ignore_on_load_unexpected  # a set; in early 5.x, a list or None
        container: Any = set if isinstance(ignored, set) else list
        guards = [f"^{re.escape(name)}$" for name in shards.guard_ranks(description["structure"])]
        model._keys_to_ignore_on_load_unexpected = container([*(ignored or ()), f"^{TRANSIENT}", *guards])

    def _process_model_after_weight_loading(self, model: "PreTrainedModel", **_: Any) -> "PreTrainedModel":
        if self.pre_quantized:
            _restore_integers(model)
            structure.finish(model, self._stored["structure"])
            del self._stored
            vars(model.config).pop("transformers_weights", None)
            return model
        conversion, self._conversion = self._conversion, None
        without_data = TritonqConfig(**self.quantization_config.to_dict())
        model.config.quantization_config = self.quantization_config = without_data
        conversion.finish(model)
        return model

    def dequantize(self, model: "PreTrainedModel", dtype: torch.dtype | None = None) -> "PreTrainedModel":
        return dequantize(model) if dtype is None else dequantize(model).to(dtype)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """Our tensors are stored under the model's own names."""
        return [] if self.pre_quantized else conversions

    def get_state_dict_and_metadata(
        self, model: "PreTrainedModel"
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        """`save_pretrained` starts here, so the config describes the model as it is by then."""
        if getattr(model, "_hf_peft_config_loaded", False):  # it saves the adapter alone
            return None, {}
        packed = native.pack(model)[0]
        _unshare_config(model)
        model.config.quantization_config = self.quantization_config = TritonqConfig(**packed.header)
        model._weight_conversions, model._keys_to_ignore_on_save = [], None
        return packed.state_dict(), packed.metadata

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @staticmethod
    def attach(model: "PreTrainedModel") -> None:
        vars(model)["hf_quantizer"] = TritonqQuantizer(TritonqConfig())

    @staticmethod
    def detach(model: "PreTrainedModel") -> None:
        """Remove the quantizer from a model that is float again."""
        if hasattr(model.config, "quantization_config"):
            _unshare_config(model)
        for name in ("hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"):
            vars(model).pop(name, None)
        for name in ("quantization_config", "_is_quantized"):
            vars(model.config).pop(name, None)


def _unshare_config(model: "PreTrainedModel") -> None:
    """Give the model a copy of its config, which another model may share."""
    shared, private = model.config, copy.copy(model.config)
    for module in (module for module in model.modules() if vars(module).get("config") is shared):
        module.config = private


def _take_dtypes(model: "PreTrainedModel", stored: dict[str, Any]) -> None:
    """Record the requested dtype for each int8 layer, in place of the one that it was saved with."""
    kept = set(model._keep_in_fp32_modules or ()) if model.dtype == torch.float16 else set()
    kept |= set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, entry in stored["buffers"].items():
        entry["dtype"] = dtype_name(torch.float32 if any(pattern in name for pattern in kept) else model.dtype)


def _restore_integers(model: nn.Module) -> None:
    """Undo the cast to fp32 that early 5.x gives all tensors of some modules, such as T5's `wo`."""
    for layer in int8_layers(model).values():
        for name in ("codes", "rotation", "input_zero_point", "weight_sum", "weight_zero_point"):
            if (buffer := layer._buffers[name]) is not None and buffer.is_floating_point():
                layer._buffers[name] = buffer.to(torch.int8 if name == "codes" else torch.int32)


if FORMAT not in auto.AUTO_QUANTIZER_MAPPING:
    auto.register_quantization_config(FORMAT)(TritonqConfig)
    auto.register_quantizer(FORMAT)(TritonqQuantizer)
