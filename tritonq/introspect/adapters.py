"""PEFT's adapters in a model: how to store those of transformers' `load_adapter`, and how to take any out."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from tritonq.core.errors import CheckpointError, InputError

#: Options that only say how the adapter began, or that name code to import.
_LEFT_OUT = ("init_lora_weights", "megatron_config", "megatron_core", "auto_mapping", "base_model_name_or_path")


def layers_of(model: nn.Module) -> list[Any]:
    """PEFT's layers, each of which wraps one of the model's."""
    return [module for module in model.modules() if hasattr(module, "base_layer") and hasattr(module, "merge")]


def describe(model: Any) -> dict[str, Any] | None:
    if merged := [name for layer in layers_of(model) for name in layer.merged_adapters]:
        raise InputError(  # a model that loaded it would apply the adapter a second time
            f"the adapter {merged[0]!r} is merged into the weights and still loaded; before you save the model, "
            "unload it (unload_lora_weights or tritonq.merge_lora) or unmerge it"
        )
    if not (getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "add_adapter") and layers_of(model)):
        return None
    configs = {name: config.to_dict() for name, config in model.peft_config.items()}
    first = layers_of(model)[0]
    return {
        "configs": json.loads(json.dumps(configs, default=lambda x: sorted(x) if isinstance(x, set) else None)),
        "active": list(first.active_adapters),
        "disabled": first.disable_adapters,
    }


def add(model: Any, described: Mapping[str, Any] | None) -> None:
    """Their weights are left for the checkpoint to fill."""
    if not described:
        return
    try:
        import peft
    except ImportError as error:
        raise CheckpointError("its model has LoRA adapters, which take peft: install that") from error
    for name, config in described["configs"].items():
        if config["peft_type"] != "LORA":
            raise CheckpointError(f"its adapter {name!r} is of the type {config['peft_type']}, and not a LoRA")
        options = {key: value for key, value in config.items() if key not in _LEFT_OUT}
        model.add_adapter(peft.LoraConfig.from_peft_type(**options), name)
    model.set_adapter(described["active"])
    if described["disabled"]:
        model.disable_adapters()


def remove(model: Any) -> Any:
    """The model within, with each of its layers in the place of PEFT's wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    wrappers = set(layers_of(model))
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in wrappers:
                parent._modules[name] = child.get_base_layer()
            elif hasattr(child, "unload_and_optionally_merge_module"):  # a module that was trained whole
                parent._modules[name] = child.unload_and_optionally_merge_module(True, False, None)
    for module in model.modules():
        for name in ("peft_config", "_hf_peft_config_loaded"):
            vars(module).pop(name, None)
    return model
