"""Tell vLLM which of its layers a checkpoint holds in int8, and refuse what it cannot serve."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from tritonq.checkpoint import header
from tritonq.core.errors import CheckpointError
from tritonq.plugins.vllm.method import OPTIONAL, Entry, Int8Method

_KINDS = ("linear", "embedding")

#: They look for files that we do not write, or build the model without calling the plugin.
_REFUSED_LOAD_FORMATS = ("pt", "npcache", "mistral", "tensorizer", "ipc_cache", "modelexpress")

#: Where vLLM's models name a layer differently from transformers, and their weight mappers do not say so.
_ALIASES = (
    (r"^\.?((model|transformer|bert|roberta|modernbert)\.)?", ""),  # an embedder may lack the base model's name
    (r"\.attention\.output\.qkv_proj$", ".attention.self.qkv_proj"),  # BERT
    (r"^encoder_layer\.", ""),  # ModernBERT
    (r"^pooling\.", "head."),  # ModernBERT
)


def key_of(name: str) -> str:
    """The one name for a layer that vLLM knows by several."""
    for pattern, replacement in _ALIASES:
        name = re.sub(pattern, replacement, name)
    return name


class Int8Config(QuantizationConfig):
    def __init__(self, stored: Mapping[str, Entry]) -> None:
        super().__init__()
        self.stored = stored  # by the checkpoint's names
        self._mappers: list[WeightsMapper] = []
        self._int8_tables: set[str] = set()
        self._index()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        layers = header.layers_in(config)
        for name, entry in layers.items():
            if entry["kind"] not in _KINDS:
                raise CheckpointError(
                    f"vLLM cannot serve {name!r}, an int8 layer of the kind {entry['kind']!r}; "
                    "convert the model with such layers in `exclude`, or use `tritonq serve`"
                )
            if others := sorted(set(entry["optional"]) - set(OPTIONAL)):
                raise CheckpointError(
                    f"vLLM cannot serve {name!r}, which has zero points ({', '.join(others)}); "
                    "serve the checkpoint that it was imported from"
                )
        return cls(layers)

    def apply_vllm_mapper(self, mapper: WeightsMapper) -> None:
        self._mappers.append(mapper)
        self._index()

    def _index(self) -> None:
        self.entries = {self.key_of_stored(name): entry for name, entry in self.stored.items()}

    def key_of_stored(self, name: str) -> str:
        """The key of a layer of the checkpoint. vLLM's mappers work on the names of tensors."""
        name += ".codes"
        for mapper in self._mappers:
            name = mapper.map_name(name) or name
        return key_of(name.removesuffix(".codes"))

    def get_quant_method(self, layer: nn.Module, prefix: str) -> LinearMethodBase | None:
        if not isinstance(layer, LinearBase | VocabParallelEmbedding):
            return None
        if (load_format := get_current_vllm_config().load_config.load_format) in _REFUSED_LOAD_FORMATS:
            raise CheckpointError(f"vLLM cannot load a tritonq checkpoint with --load-format {load_format}; omit it")
        if isinstance(layer, LinearBase):
            return self._int8_method(prefix) or UnquantizedLinearMethod()
        if self._needs_float_table(layer, prefix):
            return None
        if method := self._int8_method(prefix):
            self._int8_tables.add(key_of(prefix))
        return method

    def _int8_method(self, prefix: str) -> Int8Method | None:
        key = key_of(prefix)
        parent, dot, last = key.rpartition(".")
        names = [last] if key in self.entries else self.packed_modules_mapping.get(last, [last])
        members = [parent + dot + name for name in names]
        entry = self.entries.get(members[0])
        if any(self.entries.get(member) != entry for member in members):
            raise CheckpointError(
                f"vLLM joins {', '.join(names)} into {prefix!r}, so they must be converted alike: "
                "all in int8 with one recipe, or all in float"
            )
        return None if entry is None else Int8Method(prefix, members, entry)

    def _needs_float_table(self, layer: nn.Module, prefix: str) -> bool:
        """Whether vLLM will use this output head or embedding table together with a float one."""
        model = get_current_vllm_config().model_config
        if not isinstance(layer, ParallelLMHead):  # a reranker takes its classifier from the rows of a float table
            return hasattr(model.hf_config, "classifier_from_token")
        owner = self.entries.get(key_of(prefix), {}).get("owner")
        is_tied_to_float = owner is not None and self.key_of_stored(owner) not in self._int8_tables
        return is_tied_to_float or model.runner_type == "pooling"  # which drops the head, or builds a float one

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
