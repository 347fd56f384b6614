"""Tell vLLM which of its layers a checkpoint holds in int8, and refuse what it cannot serve."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from tritonq.checkpoint import header, io, native
from tritonq.checkpoint.restore import TRANSIENT
from tritonq.core.errors import CheckpointError
from tritonq.introspect.origin import Origin, is_hub_name
from tritonq.plugins.vllm.method import SHARED, Int8Method

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


_KINDS = ("linear", "embedding")


class Int8Config(QuantizationConfig):
    def __init__(self, layers: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self._layers = layers
        self._unchecked: Origin | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        layers = header.layers_in(config)
        for name, entry in layers.items():
            if entry["kind"] not in _KINDS:
                raise CheckpointError(
                    f"vLLM cannot serve {name!r}, an int8 layer of the kind {entry['kind']!r}; "
                    "convert the model with such layers in `exclude`, or use `tritonq serve`"
                )
            if others := sorted(set(entry["optional"]) - set(SHARED)):
                raise CheckpointError(
                    f"vLLM cannot serve {name!r}, which has zero points ({', '.join(others)}); "
                    "serve the checkpoint that it was imported from"
                )
        return cls(layers)

    def maybe_update_config(
        self, model_name: str, hf_config: "PreTrainedConfig | None" = None, revision: str | None = None
    ) -> None:
        """vLLM calls it once, before it starts its workers."""
        if Path(model_name).is_dir():
            native.verify(Path(model_name))
        elif is_hub_name(model_name):  # only a worker knows which folder vLLM downloads into
            self._unchecked = Origin(model_name, revision)

    def _check_download(self) -> None:
        origin, self._unchecked = self._unchecked, None
        if origin is not None and get_tensor_model_parallel_rank() == 0:
            native.verify(io.download(origin._replace(cache_dir=get_current_vllm_config().load_config.download_dir)))

    def apply_vllm_mapper(self, mapper: WeightsMapper) -> None:
        """Rename the layers as vLLM does. Its rules apply to the names of tensors."""
        names = {mapper.map_name(f"{name}.codes"): entry for name, entry in self._layers.items()}
        self._layers = {name.removesuffix(".codes"): entry for name, entry in names.items() if name is not None}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | VocabParallelEmbedding):
            return None
        self._check_download()
        parent, dot, last = prefix.rpartition(".")
        members = [last] if prefix in self._layers else self.packed_modules_mapping.get(last, [last])
        entries = [self._layers.get(parent + dot + member) for member in members]
        if any(entry != entries[0] for entry in entries):
            raise CheckpointError(
                f"vLLM joins {', '.join(members)} into {prefix!r}, so they must be converted alike: "
                "all in int8 with one recipe, or all in float"
            )
        if entries[0] is None:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        return Int8Method(prefix, entries[0]["optional"])

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper(weights_transforms=[_without_extras])

    def get_name(self) -> str:
        return header.FORMAT

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def _without_extras(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Drop the stored buffers, which vLLM computes itself, and the empty placeholders of the weights."""
    return ((name, tensor) for name, tensor in tensors if TRANSIENT not in name and tensor.numel())
