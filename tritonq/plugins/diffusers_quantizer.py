"""diffusers' ways to load and save a model, for int8 ones. Importing this registers them."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from tritonq.checkpoint import files, native, shards, structure
from tritonq.checkpoint.formats import comfyui
from tritonq.checkpoint.header import FORMAT, NOTE, VERSION
from tritonq.checkpoint.restore import TRANSIENT, named
from tritonq.conversion import blockwise
from tritonq.conversion.reverse import dequantize
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import heads
from tritonq.nn.layer import int8_layers
from tritonq.plugins.options import LoadOptions
from tritonq.plugins.options import Method as Method  # older pickles look for it here

_TOO_OLD = "this version of diffusers does not show us its files; upgrade it, or use tritonq.load or tritonq.convert"


class Header(LoadOptions, QuantizationConfigMixin):
    """A checkpoint's `quantization_config`, or the options of `quant_backend="tritonq"`."""


class Quantizer(DiffusersQuantizer):
    """It reads and writes a checkpoint of ours. For a float one, diffusers gets a `Converter` in its place."""

    model: Any  # diffusers does not say which model it is saving
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True

    def __new__(cls, config: object = None, pre_quantized: bool = False) -> "Quantizer":
        return super().__new__(Converter if config is not None and not pre_quantized else cls)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        paths = [Path(path) for path in checkpoint_files]
        with named(paths[0].parent):
            self._stored = shards.description_in(paths, vars(self.quantization_config))
            files.check_tensors(paths)
        self._paths, guards = paths, shards.guard_ranks(self._stored["structure"])
        return [
            key
            for key in (*loaded_keys, *self._stored["aliases"])
            if key not in guards and not key.startswith(TRANSIENT)
        ]

    def _process_model_before_weight_loading(self, model: nn.Module, **_: Any) -> None:
        if not hasattr(self, "_paths"):
            raise CheckpointError(_TOO_OLD)
        with named(self._paths[0].parent):
            native.make_empty_layers(model, self._paths, self._stored)
        layers = int8_layers(model).items()
        self._buffers = {f"{path}.{name}" for path, layer in layers for name, _ in layer.named_buffers()}

    def check_if_quantized_param(
        self, model: nn.Module, param_value: Tensor, param_name: str, state_dict: dict[str, Tensor], **_: object
    ) -> bool:
        return param_name in self._buffers

    def create_quantized_param(
        self, model: Any, _: Tensor, name: str, device: Any, state: Any, *__: Any, **___: Any
    ) -> Any:
        """It takes the stored tensor, since diffusers has cast the scales to the model's dtype."""
        path, _dot, key = name.rpartition(".")
        layer = model.get_submodule(path)
        layer._buffers[key] = state[name].to(device)
        if key == "codes":  # `device_map` moves the model before we get it back, so nothing may stay on the meta device
            layer.finish_loading()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, stored in self._stored["aliases"].items():
            path, _dot, key = name.removeprefix(TRANSIENT).rpartition(".")
            setattr(model.get_submodule(path), key, operator.attrgetter(stored.removeprefix(TRANSIENT))(model))
        structure.finish(model, self._stored["structure"])
        return self._adopt(model)

    def _adopt(self, model: Any) -> Any:
        self.model, model.is_quantized = model, False  # or diffusers would refuse to cast it
        _mark(model)
        return model

    def dequantize(self, model: Any) -> Any:
        return dequantize(model)

    def get_state_dict_and_metadata(
        self, state_dict: Any, safe_serialization: bool = True
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        if not safe_serialization:
            raise InputError("an int8 model is saved as safetensors only; leave out safe_serialization=False")
        packed = native.pack(self.model)[0]
        return packed.state_dict(), packed.metadata

    @staticmethod
    def attach(model: Any) -> None:
        vars(model)["hf_quantizer"] = quantizer = Quantizer(Header(), pre_quantized=True)
        quantizer.model = model
        _mark(model)

    @staticmethod
    def detach(model: Any) -> None:
        """Remove the quantizer from a model that is float again."""
        for name in ("hf_quantizer", "quantization_method"):
            vars(model).pop(name, None)
        settings = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(settings)

    @staticmethod
    def kept_in_fp32(model: Any, name: str) -> bool:
        """Whether the model's class asks for fp32 in its module or tensor `name`."""
        kept = model._keep_in_fp32_modules or []
        return not set(name.split(".")).isdisjoint([kept] if isinstance(kept, str) else kept)

    @staticmethod
    def renamed(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Tensors that have the names of the model's original code, as `from_single_file` would rearrange them."""
        from diffusers.loaders import single_file_model

        if (kind := single_file_model._get_single_file_loadable_mapping_class(type(model))) is None:
            return tensors
        entry: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[kind]
        converted, state = entry["checkpoint_mapping_fn"](checkpoint=tensors, config=model.config), model.state_dict()
        unused = model._keys_to_ignore_on_load_unexpected or ()
        return {
            name: tensor
            for name, tensor in converted.items()
            if name in state or not any(re.search(pattern, name) for pattern in unused)
        }


class Converter(Quantizer):
    """It converts a float checkpoint, block by block, just before diffusers would load that.

    diffusers then has no tensor left to load, and places the int8 model as `device_map` or `device` says.
    """

    def __init__(self, config: Any, pre_quantized: bool = False) -> None:
        super().__init__(Header(), pre_quantized=False)
        self._options = {
            name: value for name, value in vars(config).items() if name not in ("quant_method", "temp_dir")
        }
        self._device, self._paths, self._is_converted = torch.device("cpu"), [], False
        self._unused: list[str] = []  # the stored tensors that the model has no place for

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, dict):
            if "disk" in device_map.values():
                raise InputError("TritonqConfig cannot leave int8 layers on disk; give device_map more memory")
            self._device = min(map(torch.device, device_map.values()), key=lambda device: device.type == "cpu")

    def update_torch_dtype(self, torch_dtype: torch.dtype) -> torch.dtype:
        self._dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """Only `from_pretrained` calls it."""
        self._paths = [Path(path) for path in checkpoint_files]
        return self._unused

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """`from_single_file` calls it before the conversion, and `from_pretrained` after."""
        if self._is_converted:
            return {}
        _check_float(comfyui.denoiser_names(state_dict))  # diffusers' converters would drop the scales
        return dict(state_dict)  # which may be the caller's

    def update_missing_keys(self, model: nn.Module, missing_keys: list[str], prefix: str) -> list[str]:
        return []

    def _process_model_before_weight_loading(self, model: Any, state_dict: Any = None, **_: Any) -> None:
        tensors, paths = self._mapped(model) if state_dict is None else (state_dict, {})
        state = model.state_dict()
        _check_fit(model, state, tensors)
        self._unused += [name for name in tensors if name not in state]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and self._dtype is not None:
                tensor.data = tensor.data.to(torch.float32 if self.kept_in_fp32(model, name) else self._dtype)
        blockwise.attach_weights(model.eval(), tensors, paths)
        options, self._options = self._options, {}  # the model keeps its quantizer, and should not keep the data
        blockwise.convert_offloaded(model, **{"device": self._device} | options)
        for name in state:
            tensors.pop(name, None)
        self._is_converted = True

    def _mapped(self, model: Any) -> tuple[dict[str, Tensor], dict[str, Path]]:
        """The checkpoint's tensors, which take no memory until they are read, and the files to read them from."""
        from diffusers.models.model_loading_utils import load_state_dict

        if not self._paths:
            raise CheckpointError(_TOO_OLD)
        tensors = {name: tensor for path in self._paths for name, tensor in load_state_dict(str(path)).items()}
        model._fix_state_dict_keys_on_load(tensors)
        _check_float(tensors.keys() - model.state_dict().keys())
        readable = (path for path in self._paths if path.suffix == ".safetensors")
        return tensors, {name: path for path in readable for name in files.names_in(path)}

    def check_if_quantized_param(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        return self._adopt(model)


def _check_float(names: set[str]) -> None:
    if any(name.endswith(comfyui.MARKER) for name in names):
        raise CheckpointError(
            "the file is quantized for ComfyUI already; read an int8 one with tritonq.load(file, model)"
        )
    heads.check_no_scales(names)


def _check_fit(model: nn.Module, state: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """diffusers only warns of a missing weight."""
    missing = [name for name, tensor in state.items() if tensor.is_meta and name not in tensors]
    misfits = [
        f"{name} is {_kind(tensors[name])} there and {_kind(tensor)} here"
        for name, tensor in state.items()
        if name in tensors
        and (tensors[name].shape != tensor.shape or tensor.is_floating_point() > tensors[name].is_floating_point())
    ]
    heads.check_fit(model, missing, [], misfits)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _mark(model: Any) -> None:
    """Set a `quantization_config` that holds for any weights, since diffusers saves it before it calls us."""
    model.register_to_config(quantization_config={"quant_method": FORMAT, "version": VERSION, "note": NOTE})


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[FORMAT] = Header
auto.AUTO_QUANTIZER_MAPPING[FORMAT] = Quantizer  # type: ignore[assignment]
