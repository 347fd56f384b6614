"""diffusers' `from_pretrained` and `save_pretrained` for converted models. Importing this registers them."""

import enum
import operator
from pathlib import Path
from typing import Any

from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from tritonq.checkpoint import files, native, shards, structure
from tritonq.checkpoint.header import FORMAT, NOTE, VERSION
from tritonq.checkpoint.restore import TRANSIENT, named
from tritonq.conversion.reverse import dequantize
from tritonq.core.errors import CheckpointError, InputError
from tritonq.nn.layer import int8_layers


class Method(enum.StrEnum):
    """The name of the quantization method. It is an enum because diffusers reads its `value`."""

    TRITONQ = FORMAT


class Header(QuantizationConfigMixin):
    def __init__(self, **header: Any) -> None:
        vars(self).update(header)
        self.quant_method: Any = Method.TRITONQ

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class Quantizer(DiffusersQuantizer):
    model: Any  # diffusers does not say which model it is saving
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True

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
            raise CheckpointError(
                "this version of diffusers does not show us its files; upgrade it, or use tritonq.load"
            )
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
        model.get_submodule(path)._buffers[key] = state[name].to(device)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, stored in self._stored["aliases"].items():
            path, _dot, key = name.removeprefix(TRANSIENT).rpartition(".")
            setattr(model.get_submodule(path), key, operator.attrgetter(stored.removeprefix(TRANSIENT))(model))
        structure.finish(model, self._stored["structure"])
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
        vars(model)["hf_quantizer"] = quantizer = Quantizer(Header())
        quantizer.model = model
        _mark(model)

    @staticmethod
    def detach(model: Any) -> None:
        """Remove the quantizer from a model that is float again."""
        for name in ("hf_quantizer", "quantization_method"):
            vars(model).pop(name, None)
        settings = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(settings)


def _mark(model: Any) -> None:
    """Set a `quantization_config` that holds for any weights, since diffusers saves it before it calls us."""
    model.register_to_config(quantization_config={"quant_method": FORMAT, "version": VERSION, "note": NOTE})


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[FORMAT] = Header
auto.AUTO_QUANTIZER_MAPPING[FORMAT] = Quantizer
