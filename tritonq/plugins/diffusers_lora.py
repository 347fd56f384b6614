"""Let diffusers' own calls load and fuse LoRAs in int8 models. Importing this module patches diffusers."""

from collections.abc import Callable
from typing import Any

from diffusers.loaders import lora_pipeline
from diffusers.loaders.lora_base import LoraBaseMixin
from diffusers.loaders.peft import PeftAdapterMixin
from torch import Tensor, nn

from tritonq.conversion import lora
from tritonq.introspect import adapters
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.plugins.patching import patch


def _fuse(original: Callable, owner: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers scales and merges one layer after another, so a failure would leave the first ones changed."""
    models = [
        part for part in (owner, *vars(owner).values()) if isinstance(part, nn.Module)
    ]  # a model, or a pipeline's
    wrappers = [wrapper for model in models for wrapper in adapters.layers_of(model)]
    with lora.all_or_nothing(wrappers if any(map(int8_layers, models)) else []):
        original(owner, *args, **kwargs)


def _pad_lora(original: Callable, kind: type, transformer: nn.Module, lora_state_dict: dict[str, Tensor]) -> Any:
    """Flux's loader looks for each layer's weight in the state dict, to learn its shape and device."""

    def add_weights(module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
        state.update({f"{name}.weight": layer.weight for name, layer in int8_layers(module).items()})

    with transformer.register_state_dict_post_hook(add_weights):
        return original(kind, transformer, lora_state_dict)


def _weight_to_widen(original: Callable, model: nn.Module, module: nn.Module) -> Tensor:
    """A control LoRA replaces Flux's input layer with a wider one, which is float."""
    return module.float_parameter().data if isinstance(module, Int8Layer) else original(model, module)


patch(LoraBaseMixin, "fuse_lora", _fuse)
patch(PeftAdapterMixin, "fuse_lora", _fuse)
patch(lora_pipeline.FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict", _pad_lora)
patch(lora_pipeline, "_maybe_dequantize_weight_for_expanded_lora", _weight_to_widen)
