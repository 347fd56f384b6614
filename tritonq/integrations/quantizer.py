"""transformers' `from_pretrained` and `save_pretrained` for converted models. Importing this registers them."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritonq.checkpoint import files, native, shards, structure
from tritonq.checkpoint.header import FORMAT, NOTE
from tritonq.checkpoint.restore import TRANSIENT, named
from tritonq.core.config import dtype_name
from tritonq.core.errors import CheckpointError
from tritonq.integrations import adapters
from tritonq.integrations.heads import for_head_of
from tritonq.nn import MultiheadAttention


class TritonqConfig(QuantizationConfigMixin):
    def __init__(self, **header: Any) -> None:
        for name, value in header.items():
            setattr(self, name, value)


class TritonqQuantizer(HfQuantizer):
    def update_attn_implementation(self, config: Any) -> Any:
        """It is the last call before transformers looks for the weights. NOTE is there to stop it without tritonq."""
        if getattr(config, "transformers_weights", None) == NOTE:
            del config.transformers_weights
        return config

    update_tp_plan = update_attn_implementation  # its place in earlier versions

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        paths = [Path(path) for path in checkpoint_files or ()]
        with named(paths[0].parent if paths else Path("the checkpoint")):
            description = shards.description_in(paths, vars(self.quantization_config))
            files.check_tensors(paths)
            adapters.add(model, description.get("adapters"))
            self._structure, aliases = for_head_of(model, description["structure"], description["aliases"])
            _take_dtypes(model, self._structure)
            structure.rebuild(model, self._structure)
            _check_counts(model, paths, description["aliases"])
        for attention in (module for module in model.modules() if isinstance(module, MultiheadAttention)):
            vars(attention)["_is_hf_initialized"] = True  # or transformers would reset its parameters
        own = model.state_dict()
        # A converted head is tied no longer, and the user may have tied what the config does not.
        pairs = (getattr(model, "all_tied_weights_keys", {}) | aliases).items()
        model.all_tied_weights_keys = {target: source for target, source in pairs if target in own and source in own}
        ignored = model._keys_to_ignore_on_load_unexpected  # a set; in early 5.x, a list or None
        container: Any = set if isinstance(ignored, set) else list
        guards = [f"^{re.escape(name)}$" for name in shards.guard_ranks(description["structure"])]
        model._keys_to_ignore_on_load_unexpected = container([*(ignored or ()), f"^{TRANSIENT}", *guards])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        structure.finish(model, self._structure)
        del self._structure
        return model

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The tensors are stored under the model's own names."""
        return []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """`save_pretrained` starts here, so the config describes the model as it is by then."""
        if getattr(model, "_hf_peft_config_loaded", False):  # it saves the adapter alone
            return None, {}
        packed = native.pack(model)[0]
        shared, own = model.config, copy.copy(model.config)  # a float model may have the same one
        for module in (module for module in model.modules() if vars(module).get("config") is shared):
            module.config = own
        model.config.quantization_config = self.quantization_config = TritonqConfig(**packed.header)
        model._weight_conversions, model._keys_to_ignore_on_save = [], None
        return packed.state_dict(), packed.metadata

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _take_dtypes(model: Any, stored: Any) -> None:
    """The int8 layers stand for float ones of the dtype that was asked for, which need not be the saved one."""
    kept = set(model._keep_in_fp32_modules or ()) if model.dtype == torch.float16 else set()
    kept |= set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for name, entry in stored["buffers"].items():
        entry["dtype"] = dtype_name(torch.float32 if any(own in name for own in kept) else model.dtype)


def _check_counts(model: Any, paths: list[Path], aliases: Any) -> None:
    """transformers would only warn of a missing tensor, and leave it unwritten."""
    stored = [*aliases, *(name for path in paths for name in files.names_in(path))]
    own = model.state_dict()
    for kind in (".codes", ".weight_scale", ".multiplier"):
        wanted = sum(name.endswith(kind) for name in own)
        if paths and (found := sum(name.endswith(kind) for name in stored)) < wanted:
            raise CheckpointError(f"it has {found} tensors named *{kind}, and its layers need {wanted}")


if FORMAT not in auto.AUTO_QUANTIZER_MAPPING:
    auto.register_quantization_config(FORMAT)(TritonqConfig)
    auto.register_quantizer(FORMAT)(TritonqQuantizer)
