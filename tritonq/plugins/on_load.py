"""Convert a float model as `from_pretrained` loads it. Its blocks stay on disk until each layer's turn comes."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import accelerate
import safetensors.torch
import torch
from torch import Tensor

from tritonq.checkpoint import files
from tritonq.conversion import blockwise
from tritonq.core.config import dtype_name
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import heads, offload


def _is_news(record: logging.LogRecord) -> bool:
    """accelerate warns that weights are offloaded, which the user has not asked for and will not see."""
    return "on the meta device because they were offloaded" not in record.getMessage()


class Conversion:
    """One call of `from_pretrained`, whose steps come here in this order."""

    def __init__(self, model: Any, paths: list[Path]) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise InputError("TritonqConfig cannot shard a model; load it sharded, then call tritonq.convert")
        self._places = blockwise.places(model)
        self._blocks = tuple(f"{name}." for name, place in self._places.items() if place == "disk")
        self._parameters = {name: own.dtype for name, own in model.named_parameters() if name.startswith(self._blocks)}
        self._stored = {name for path in paths if path.suffix == ".safetensors" for name in files.names_in(path)}
        kinds = {name.rpartition(".")[2] for name in model.state_dict()}  # transformers may rename the rest
        heads.check_no_scales(name for name in self._stored if name.rpartition(".")[2] not in kinds)
        self._scratch = tempfile.TemporaryDirectory(prefix="tritonq-")
        self._index: dict[str, dict[str, str]] = {}

    def is_on_disk(self, name: str) -> bool:
        return name in self._parameters

    def take_over(self, device_map: dict[str, Any]) -> None:
        """transformers loads by this very dict. What it says now is for the converted model."""
        if "disk" in device_map.values():
            raise InputError("TritonqConfig cannot leave int8 layers on disk; give device_map more memory")
        self._device_map, self._wanted = device_map, dict(device_map)
        device_map.clear()
        device_map.update(self._places)
        logging.getLogger("accelerate.big_modeling").addFilter(_is_news)

    def convert(self, tensors: dict[str, Any], source_patterns: list[str], missing_keys: Any, **_: Any) -> Any:
        """transformers' name for what it does to each tensor of a block.

        One that is not in a safetensors file as it is, such as experts that have just been stacked, goes into one.
        """
        if source_patterns[0] in self._stored:
            return tensors
        for name, own in tensors.items():
            tensor: Tensor = (own[0] if isinstance(own, list) else own).to(self._parameters[name]).contiguous()
            path = str(Path(self._scratch.name) / f"{len(self._index)}.safetensors")
            safetensors.torch.save_file({name: tensor}, path)
            self._index[name] = {"safetensors_file": path, "weight_name": name, "dtype": dtype_name(tensor.dtype)}
            missing_keys.discard(name)
        return {}

    def finish(self, model: Any, options: dict[str, Any]) -> None:
        logging.getLogger("accelerate.big_modeling").removeFilter(_is_news)
        for hook in (hook for hook in offload.hooks_in(model) if getattr(hook, "offload", False)):
            hook.weights_map.dataset.index.update(self._index)
        devices = sorted({torch.device(place) for place in self._wanted.values()}, key=lambda own: own.type == "cpu")
        with self._scratch:
            try:
                blockwise.convert_offloaded(model, devices[0], **options)
            except KeyError as error:  # from accelerate, when it looks for the tensor on disk
                if error.args and error.args[0] in self._parameters:
                    raise CheckpointError(f"the checkpoint lacks {error.args[0]}, which its config declares") from error
                raise
        self._device_map.clear()  # an adapter is loaded by it next
        self._device_map.update(self._wanted)
        if len(devices) == 1:
            model.to(devices[0])
        else:
            skipped = model._skip_keys_device_placement
            accelerate.dispatch_model(model, self._wanted, skip_keys=skipped, offload_buffers=True)
