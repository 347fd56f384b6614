"""An int8 layer inside one of vLLM's: a linear layer, an output head or an embedding table, whole or sharded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from tritonq.core.config import BLOCK, WIDE_BLOCK, round_up
from tritonq.core.errors import CheckpointError
from tritonq.core.spec import LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops.layer import int8_layer

#: What a checkpoint's `quantization_config` says about one layer.
Entry = Mapping[str, Any]

#: These tensors have a row for each output, so vLLM can join, split and reorder them as it does a float weight.
PER_OUTPUT = ("codes", "weight_scale")

#: These and the rotation act on the input, so the layers that vLLM joins must have the same ones.
OPTIONAL = ("multiplier", "input_scale")


def tensors_of(entry: Entry) -> list[str]:
    """The tensors that a checkpoint stores for a layer, apart from its bias. A tied head uses its owner's."""
    names = [*PER_OUTPUT, "rotation", *entry["optional"]]
    return [name for name in names if name == "input_scale"] if "owner" in entry else names


class Int8Method(LinearMethodBase):
    """vLLM splits the outputs among ranks, and we split the inputs.

    A rank's inputs may start or end inside a rotation block. It then holds that block's codes whole, and fills in
    zeros for the inputs of other ranks. The layer is linear, so the sum over ranks is still the whole layer's output.
    """

    def __init__(self, name: str, members: Sequence[str], entry: Entry) -> None:
        """`members` are the keys of the checkpoint's layers that vLLM joins into this one."""
        self._name, self.members, self._entry = name, members, entry
        self._rotation: int | None = entry.get("rotation")  # format 1 has it only among the tensors
        self._table: VocabParallelEmbedding | None = None  # if this is a tied head
        self._received: set[tuple[str, str]] = set()
        self._shared: dict[str, dict[str, Tensor]] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: object,
    ) -> None:
        first = layer.tp_rank * input_size_per_partition if input_size_per_partition < input_size else 0
        # The rotation may not be known yet, so we take whole blocks of the widest that fits.
        self._widest = WIDE_BLOCK if round_up(input_size, BLOCK) % WIDE_BLOCK == 0 else BLOCK
        start, last = first - first % self._widest, first + input_size_per_partition
        outputs, depth = sum(output_partition_sizes), round_up(last - start, self._widest)
        self._width, self._dtype = min(depth, input_size - start), params_dtype
        self._columns, self._padding = slice(start, start + depth), (first - start, start + self._width - last)
        shapes = {"weight_scale": outputs, "multiplier": self._width, "input_scale": 1}
        for name in tensors_of(self._entry):
            if name == "codes":
                data = torch.zeros(outputs, depth, dtype=torch.int8)
            elif name == "rotation":
                data = torch.tensor(self._entry.get("rotation", BLOCK), dtype=torch.int32)
            else:
                data = torch.full([shapes[name]], torch.nan, dtype=torch.float32)  # until it is loaded
            layer.register_parameter(name, parameter := nn.Parameter(data, requires_grad=False))
            if name in PER_OUTPUT:
                set_weight_attrs(parameter, {"output_dim": 0, "weight_loader": weight_loader})
            else:
                set_weight_attrs(parameter, {"weight_loader": default_weight_loader})
            if name in OPTIONAL:
                set_weight_attrs(parameter, {"dummy_weight_value": 1.0})
        # vLLM's models read a layer's dtype and device from this.
        layer.register_buffer("weight", torch.empty(0, dtype=params_dtype), persistent=False)

    def tie_weights(self, layer: nn.Module, embed_tokens: VocabParallelEmbedding) -> nn.Module:
        """An int8 head has codes of its own unless the table is int8 too."""
        if "owner" in self._entry:
            self._table = embed_tokens
        return layer

    def receive(self, layer: nn.Module, member: str, name: str, stored: Tensor) -> Tensor | None:
        """Take a tensor of one of the members. Returns this rank's columns of it, if vLLM's model is to load them."""
        self._received.add((member, name))
        stored = stored[..., self._columns] if name in ("codes", "multiplier") else stored
        if name in PER_OUTPUT:
            return stored
        self._load_shared(layer, member, name, stored)
        return None

    def _load_shared(self, layer: nn.Module, member: str, name: str, stored: Tensor) -> None:
        """It is copied once for all members, because a reload counts the copied elements to see a layer complete."""
        if name == "rotation" and self._rotation not in (None, int(stored)):
            raise CheckpointError(
                f"vLLM runs {self._name!r} with a rotation of {self._rotation}, and cannot load one of {int(stored)}"
            )
        copies = self._shared.setdefault(name, {})
        copies[member] = stored.clone()  # a streaming loader reuses its buffer
        if len(copies) < len(self.members):
            return
        if not all(torch.equal(other, stored) for other in self._shared.pop(name).values()):
            raise CheckpointError(
                f"the layers that vLLM joins into {self._name!r} differ in their {name}, so it cannot serve them; "
                "convert the model in one call, or use `tritonq serve`"
            )
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, stored)

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls it after each load and reload. It does not check that a quantized layer got all its tensors."""
        received, self._received = self._received, set()
        names = tensors_of(self._entry)
        scales = (name for name in names if getattr(layer, name).is_floating_point())
        missing = {name for name in scales if getattr(layer, name).isnan().any()}
        if received:  # some load formats fill the parameters directly
            missing |= {name for name in names for member in self.members if (member, name) not in received}
        if "owner" in self._entry and self._table is None:
            missing.add("codes")
        if missing:
            raise CheckpointError(f"the checkpoint lacks {', '.join(sorted(missing))} of {self._name!r}")
        if self._rotation is None:
            self._rotation = int((self._table or layer).rotation)
        if self._rotation not in (0, BLOCK, self._widest):
            raise CheckpointError(f"vLLM cannot serve {self._name!r}, which is rotated in blocks of {self._rotation}")

    def _weight(self, layer: Any, bias: Tensor | None = None) -> QuantizedWeight:
        holder = self._table or layer
        multiplier, input_scale = getattr(holder, "multiplier", None), getattr(layer, "input_scale", None)
        return QuantizedWeight(holder.codes, holder.weight_scale, bias, multiplier, input_scale)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = F.pad(x, self._padding) if any(self._padding) else x
        spec = LayerSpec(self._width, x.dtype, bool(self._rotation), block=self._rotation or BLOCK)
        return int8_layer(x, spec, self._weight(layer, bias))

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        rows = self._weight(layer).rows(ids.reshape(-1))
        matrix = rows.matrix(bool(self._rotation), self._width, self._rotation or BLOCK)
        return matrix.to(self._dtype).view(*ids.shape, self._width)
