"""Hand a checkpoint's tensors to vLLM's model, whose own loading code knows only weights with a row for each output."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.lifecycle import weight_update_active
from vllm.model_executor.models.utils import StageMissingLayer

from tritonq.checkpoint.restore import TRANSIENT
from tritonq.core.config import BLOCK
from tritonq.core.errors import CheckpointError, first_line
from tritonq.core.weight import QuantizedWeight
from tritonq.plugins.vllm.config import Int8Config, key_of
from tritonq.plugins.vllm.method import Int8Method, tensors_of

_logger = logging.getLogger("vllm.tritonq")  # under vLLM's, so that its settings apply

_ROWS_AT_ONCE = 4096


class Router:
    """Takes the place of a model's `load_weights`. A weight update may call it many times, with a few tensors each.

    vLLM has each int8 layer of the checkpoint in int8, in float (as BERT's pooler), or not at all (as a layer of
    another pipeline stage).
    """

    def __init__(self, model: Any, config: Int8Config, dtype: torch.dtype) -> None:
        self._load_weights, self._config, self._dtype = model.load_weights, config, dtype
        self._int8_layers: dict[str, tuple[nn.Module, Int8Method]] = {}
        self._float_widths: dict[str, int] = {}
        for name, layer in model.named_modules(remove_duplicate=False):
            key = key_of(name)
            if isinstance(method := getattr(layer, "quant_method", None), Int8Method):
                self._int8_layers |= dict.fromkeys(method.members, (layer, method))
            elif key in config.entries and "owner" not in config.entries[key] and (width := _input_width(layer)):
                self._float_widths[key] = width
        self._unfinished: dict[str, dict[str, Tensor]] = {key: {} for key in self._float_widths}
        self._absent: list[str] = []
        if self._float_widths:
            _logger.warning("vLLM has these int8 layers only in float: %s", _listed(list(self._float_widths)))

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> set[str] | None:
        self._absent = []
        try:
            loaded = self._load_weights(self._routed(weights))
        except Exception as error:
            if isinstance(error, CheckpointError) or not self._absent:
                raise
            raise CheckpointError(
                f"vLLM's model failed to load ({first_line(error):.200}), and it has no int8 layer for "
                f"{_listed(self._absent[::-1])}; convert the model with those layers in `exclude`"
            ) from error
        if self._unfinished and not weight_update_active():
            raise CheckpointError(f"the checkpoint lacks tensors of {_listed(list(self._unfinished))}")
        return loaded

    def _routed(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for full_name, tensor in weights:
            if TRANSIENT in full_name or not tensor.numel():  # buffers that vLLM computes, and placeholders
                continue
            path, _, name = full_name.rpartition(".")
            key = self._config.key_of_stored(path)
            if key not in self._config.entries or name == "bias":
                yield full_name, tensor
            elif name not in tensors_of(self._config.entries[key]):
                raise CheckpointError(f"vLLM was started with an int8 layer {path!r} that has no tensor {name!r}")
            elif key in self._int8_layers:
                layer, method = self._int8_layers[key]
                if (columns := method.receive(layer, key, name, tensor)) is not None:
                    yield full_name, columns
            elif key in self._float_widths:
                parts = self._unfinished.setdefault(key, {})
                parts[name] = tensor.clone()  # a streaming loader reuses its buffer
                if len(parts) == len(tensors_of(self._config.entries[key])):
                    del self._unfinished[key]
                    yield f"{path}.weight", _dequantized(parts, self._float_widths[key], self._dtype)
            elif name == "codes":
                # vLLM skips an empty weight that it has no use for, and stops if it has the layer under another name.
                self._absent.append(path)
                yield f"{path}.weight", torch.empty(0, 0)


def _input_width(layer: nn.Module) -> int | None:
    """None if it is not a linear layer or a table. A reranker brings back the head that its model has set aside."""
    if isinstance(layer, StageMissingLayer):
        return _input_width(layer.__dict__["module"])
    if isinstance(layer, LinearBase | VocabParallelEmbedding):
        return layer.input_size
    return layer.weight.shape[1] if isinstance(layer, nn.Linear | nn.Embedding) else None


def _dequantized(parts: Mapping[str, Tensor], width: int, dtype: torch.dtype) -> Tensor:
    weight = QuantizedWeight(parts["codes"], parts["weight_scale"], multiplier=parts.get("multiplier"))
    rotation = int(parts["rotation"])
    pieces = (weight.rows(slice(row, row + _ROWS_AT_ONCE)) for row in range(0, len(weight.codes), _ROWS_AT_ONCE))
    return torch.cat([piece.matrix(rotation > 0, width, rotation or BLOCK).to(dtype) for piece in pieces])


def _listed(names: list[str], most: int = 6) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
