"""`from_pretrained` and `save_pretrained` for converted models. Importing this registers them."""

import copy
from pathlib import Path
from typing import Any

from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritonq.checkpoint import files, native, structure
from tritonq.checkpoint.restore import TRANSIENT, named
from tritonq.core.errors import CheckpointError
from tritonq.integrations.heads import for_head_of


class TritonqConfig(QuantizationConfigMixin):
    def __init__(self, **header: Any) -> None:
        for name, value in header.items():
            setattr(self, name, value)


class TritonqQuantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        header: Any = vars(self.quantization_config)
        paths = [Path(path) for path in checkpoint_files or ()]
        with named(paths[0].parent if paths else Path("the checkpoint")):
            native.check_header(header)
            header["structure"] = for_head_of(model, header["structure"])
            structure.rebuild(model, header["structure"])
            # transformers would only warn of a missing tensor, and leave it unwritten.
            stored = [name for path in paths for name in files.names_in(path)]
            for kind in (".codes", ".weight_scale", ".multiplier"):
                wanted = sum(name.endswith(kind) for name, _ in model.named_buffers())
                if paths and (found := sum(name.endswith(kind) for name in stored)) < wanted:
                    raise CheckpointError(f"it has {found} tensors named *{kind}, and its layers need {wanted}")
        int8 = {f"{name}.weight" for name in header["structure"]["layers"]}  # a converted head is tied no longer
        tied = getattr(model, "all_tied_weights_keys", {})
        model.all_tied_weights_keys = {target: source for target, source in tied.items() if not {target, source} & int8}
        ignored = model._keys_to_ignore_on_load_unexpected  # a set; in early 5.x, a list or None
        container: Any = set if isinstance(ignored, set) else list
        model._keys_to_ignore_on_load_unexpected = container([*(ignored or ()), f"^{TRANSIENT}"])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        structure.finish(model, self.quantization_config.structure)
        return model

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        """The tensors are stored under the model's own names."""
        return []

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        """`save_pretrained` starts here, so the config describes the model as it is by then."""
        shared, own = model.config, copy.copy(model.config)  # a float model may have the same one
        for module in (module for module in model.modules() if vars(module).get("config") is shared):
            module.config = own
        model.config.quantization_config = self.quantization_config = TritonqConfig(**native.header_of(model))
        model._weight_conversions = []
        return None, {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


if native.FORMAT not in auto.AUTO_QUANTIZER_MAPPING:
    auto.register_quantization_config(native.FORMAT)(TritonqConfig)
    auto.register_quantizer(native.FORMAT)(TritonqQuantizer)
