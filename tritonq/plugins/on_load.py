"""Convert a float model as `from_pretrained` loads it. Its blocks stay on disk until each layer's turn comes."""

import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accelerate
import safetensors.torch
import torch
from torch import Tensor

from tritonq.checkpoint import files
from tritonq.conversion import blockwise
from tritonq.core.config import dtype_name
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import heads, offload

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _keep_log_record(record: logging.LogRecord) -> bool:
    """Drop accelerate's warning that weights are offloaded, since the offloading is ours and temporary."""
    return "on the meta device because they were offloaded" not in record.getMessage()


class Conversion:
    """The state of one call of `from_pretrained`, which calls these methods in order."""

    def __init__(self, model: "PreTrainedModel", paths: list[Path], options: dict[str, Any]) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise InputError("TritonqConfig cannot shard a model; load it sharded, then call tritonq.convert")
        self._places = blockwise.places(model)
        self._blocks = tuple(f"{name}." for name, place in self._places.items() if place == "disk")
        parameters = model.named_parameters()
        self._parameters = {name: tensor.dtype for name, tensor in parameters if name.startswith(self._blocks)}
        self._stored = {name for path in paths if path.suffix == ".safetensors" for name in files.names_in(path)}
        kinds = {name.rpartition(".")[2] for name in model.state_dict()}  # transformers may rename the rest
        heads.check_no_scales(name for name in self._stored if name.rpartition(".")[2] not in kinds)
        self._options = {name: value for name, value in options.items() if name != "quant_method"}
        self._scratch = tempfile.TemporaryDirectory(prefix="tritonq-", dir=self._options.pop("temp_dir", None))
        self._index: dict[str, dict[str, str]] = {}

    def is_on_disk(self, name: str) -> bool:
        return name in self._parameters

    def take_over(self, device_map: dict[str, Any]) -> None:
        """Remember `device_map` for the converted model, and change it in place to leave the blocks on disk."""
        if "disk" in device_map.values():
            raise InputError("TritonqConfig cannot leave int8 layers on disk; give device_map more memory")
        self._device_map, self._wanted = device_map, dict(device_map)
        device_map.clear()
        device_map.update(self._places)
        logging.getLogger("accelerate.big_modeling").addFilter(_keep_log_record)

    def convert(
        self, tensors: dict[str, Tensor | list[Tensor]], source_patterns: list[str], missing_keys: set[str], **_: object
    ) -> dict[str, Tensor | list[Tensor]]:
        """transformers calls this for each tensor of a block.

        A tensor that no safetensors file holds as it is, such as newly stacked experts, is written to a temporary one.
        """
        if source_patterns[0] in self._stored:
            return tensors
        for name, value in tensors.items():
            tensor: Tensor = (value[0] if isinstance(value, list) else value).to(self._parameters[name]).contiguous()
            path = str(Path(self._scratch.name) / f"{len(self._index)}.safetensors")
            safetensors.torch.save_file({name: tensor}, path)
            self._index[name] = {"safetensors_file": path, "weight_name": name, "dtype": dtype_name(tensor.dtype)}
            missing_keys.discard(name)
        return {}

    def finish(self, model: "PreTrainedModel") -> None:
        logging.getLogger("accelerate.big_modeling").removeFilter(_keep_log_record)
        for hook in (hook for hook in offload.hooks_in(model) if getattr(hook, "offload", False)):
            hook.weights_map.dataset.index.update(self._index)
        wanted = {torch.device(place) for place in self._wanted.values()}
        devices = sorted(wanted, key=lambda device: device.type == "cpu")
        with self._scratch:
            try:
                blockwise.convert_offloaded(model, **{"device": devices[0]} | self._options)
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
