"""An int8 layer inside one of vLLM's: a linear layer, an output head or an embedding table, whole or sharded."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import ChannelQuantScaleParameter

from tritonq.core.config import BLOCK, WIDE_BLOCK, round_up
from tritonq.core.errors import CheckpointError
from tritonq.core.spec import LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops.layer import int8_layer as linear

#: The optional tensors. They act on the input, so the layers that vLLM joins must have the same ones.
SHARED = ("multiplier", "input_scale")


@register_weight_loader_v2_supported_method
class Int8Method(LinearMethodBase):
    """vLLM splits the outputs among ranks, and we split the inputs.

    A rank's inputs may start or end inside a rotation block. It then holds that block's codes whole, and fills in
    zeros for the inputs of other ranks. The layer is linear, so the sum over ranks is still the whole layer's output.
    """

    def __init__(self, name: str, optional: Sequence[str]) -> None:
        self._name, self._optional = name, optional
        self._loads: Counter[str] = Counter()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        is_split = input_size_per_partition < input_size
        first = layer.tp_rank * input_size_per_partition if is_split else 0
        # The checkpoint has yet to say which rotation the layer has, so we take whole blocks of the widest that fits.
        self._widest = WIDE_BLOCK if round_up(input_size, BLOCK) % WIDE_BLOCK == 0 else BLOCK
        start, last = first - first % self._widest, first + input_size_per_partition
        outputs, depth = sum(output_partition_sizes), round_up(last - start, self._widest)
        self._width, self._dtype = min(depth, input_size - start), params_dtype
        self._padding = (first - start, start + self._width - last)

        def add(name: str, data: Tensor, load: Callable[..., None], columns: slice | None = None) -> None:
            loader = functools.partial(self._load, name, load, columns)
            layer.register_parameter(name, ChannelQuantScaleParameter(data=data, output_dim=0, weight_loader=loader))

        by_output = _copy if is_split else weight_loader
        add("codes", torch.zeros(outputs, depth, dtype=torch.int8), by_output, slice(start, start + depth))
        add("weight_scale", torch.full((outputs,), torch.nan, dtype=torch.float32), by_output)
        add("rotation", torch.zeros((), dtype=torch.int32), functools.partial(self._load_shared, "rotation"))
        shapes = {"multiplier": (self._width, slice(start, start + self._width)), "input_scale": (1, None)}
        for name in self._optional:
            size, columns = shapes[name]
            add(name, torch.ones(size, dtype=torch.float32), functools.partial(self._load_shared, name), columns)
        # vLLM's models read a layer's dtype and device from this.
        layer.register_buffer("weight", torch.empty(0, dtype=params_dtype), persistent=False)

    def _load(
        self,
        name: str,
        load: Callable[..., None],
        columns: slice | None,
        parameter: nn.Parameter,
        stored: Tensor,
        *shard: object,
    ) -> None:
        load(parameter, stored if columns is None else stored[..., columns], *shard)
        self._loads[name] += 1

    def _load_shared(self, name: str, parameter: nn.Parameter, stored: Tensor, *shard: object) -> None:
        if self._loads[name] and not torch.equal(parameter.data.cpu(), stored.cpu()):
            raise CheckpointError(
                f"the layers that vLLM joins into {self._name!r} differ in their {name}, so it cannot serve them; "
                "convert the model in one call, or use `tritonq serve`"
            )
        _copy(parameter, stored)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """An int8 head has codes of its own unless the table is int8 too."""
        if isinstance(embed_tokens.quant_method, Int8Method):
            for name, parameter in embed_tokens.named_parameters(recurse=False):
                setattr(layer, name, parameter)
            self._loads = embed_tokens.quant_method._loads
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM does not check that a quantized model's tensors have all been read."""
        names, parts = ("codes", "weight_scale", "rotation", *self._optional), max(self._loads.values(), default=1)
        missing = [name for name in names if self._loads[name] < parts]
        if missing or layer.weight_scale.isnan().any():
            raise CheckpointError(f"the checkpoint lacks {', '.join(missing) or 'some rows'} of {self._name!r}")
        if (rotation := int(layer.rotation)) not in (0, BLOCK, self._widest):
            raise CheckpointError(f"vLLM cannot serve {self._name!r}, which is rotated in blocks of {rotation}")
        self._is_rotated, self._block = rotation > 0, rotation or BLOCK
        for name in names:  # vLLM's subclass would cost microseconds in every call
            setattr(layer, name, nn.Parameter(getattr(layer, name).data, requires_grad=False))

    def _weight(self, layer: Any, bias: Tensor | None = None) -> QuantizedWeight:
        return QuantizedWeight(layer.codes, layer.weight_scale, bias, *(getattr(layer, name, None) for name in SHARED))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = F.pad(x, self._padding) if any(self._padding) else x
        spec = LayerSpec(self._width, x.dtype, self._is_rotated, block=self._block)
        return linear(x, spec, self._weight(layer, bias))

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        rows = self._weight(layer).rows(ids.reshape(-1)).matrix(self._is_rotated, self._width, self._block)
        return rows.to(self._dtype).view(*ids.shape, self._width)


def _copy(parameter: nn.Parameter, stored: Tensor, *shard: object) -> None:
    if parameter.shape != stored.shape:
        raise CheckpointError(
            f"the checkpoint has a tensor of {list(stored.shape)} where {list(parameter.shape)} belongs"
        )
    parameter.data.copy_(stored)
