"""A linear layer of a model under tensor parallelism: this rank's shard, in int8."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.introspect.tensor_parallel import is_shard
from tritonq.nn.linear import Int8Linear, linear_around
from tritonq.nn.scaling import Scaling


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # there can be none before it is imported, which is slow
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, ShardedLinear) or is_shard(module) or any(map(is_dtensor, module._parameters.values()))


class Split(NamedTuple):
    """How a weight [out, in] is sharded: along at most one dimension of its mesh."""

    mesh: Any
    axis: int | None  # of the mesh
    by_input: bool  # row-wise; otherwise column-wise
    sizes: tuple[int, ...]  # of every rank's share of the split dimension
    rank: int

    @staticmethod
    def of(weight: Any) -> "Split":
        axis = next((axis for axis, placement in enumerate(weight.placements) if not placement.is_replicate()), None)
        if axis is None:
            return Split(weight.device_mesh, None, False, (len(weight),), 0)
        mesh, by_input = weight.device_mesh, weight.placements[axis].dim % 2 == 1
        size, step = weight.shape[by_input], -(-weight.shape[by_input] // mesh.size(axis))
        sizes = tuple(max(min(step, size - rank * step), 0) for rank in range(mesh.size(axis)))
        return Split(mesh, axis, by_input, sizes, mesh.get_local_rank(axis))

    def placed(self, others: Any, placement: Any) -> list[Any]:
        return [placement if axis == self.axis else other for axis, other in enumerate(others)]

    def joined(self, local: Tensor, others: Any, placement: Any, shape: tuple[int, ...]) -> Tensor:
        """The DTensor of `shape` that has `local` on this rank."""
        from torch.distributed.tensor import DTensor

        placements, stride = self.placed(others, placement), torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=stride)


class ShardedLinear(nn.Linear):
    """It has the whole layer's sizes and bias, and takes a DTensor or this rank's part of one."""

    local: Int8Linear

    def __init__(self, layer: Any, scaling: Scaling) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.training = layer.in_features, layer.out_features, layer.training
        self._split = split = Split.of(layer.weight)
        if split.by_input and scaling.multiplier is not None:
            scaling = scaling._replace(multiplier=scaling.multiplier.split(split.sizes)[split.rank])
        self.local = Int8Linear.with_scaling(linear_around(layer.weight.detach().to_local(), layer.training), scaling)
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.local.weight

    def forward(self, input: Any) -> Tensor:
        bias: Any = self._parameters["bias"]
        if not is_dtensor(input):  # transformers adds a row-wise layer's bias itself, after the sum
            return self.local._multiply(input, bias.to_local() if is_dtensor(bias) else bias)
        from torch.distributed.tensor import Partial, Replicate, Shard

        split, last = self._split, Shard(input.dim() - 1)
        others = [Replicate() if each == last or each.is_partial() else each for each in input.placements]
        x = input.redistribute(placements=split.placed(others, last if split.by_input else Replicate()))
        local = x.to_local(grad_placements=split.placed(others, last if split.by_input else Partial()))
        shape = (*input.shape[:-1], self.out_features)
        if not split.by_input:
            out = self.local._multiply(local, bias if bias is None else bias.to_local())
            return split.joined(out, others, last, shape)
        out = split.joined(self.local._multiply(local), others, Partial(), shape)
        return out if bias is None else out + bias

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"
