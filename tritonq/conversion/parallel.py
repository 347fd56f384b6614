"""Linear layers whose weights are DTensors.

Calibration gathers each weight and each input in turn, so every rank sees what one process would, and decides alike.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.calibration.batches import first_input
from tritonq.calibration.padding import Padding
from tritonq.calibration.source import Input, Source
from tritonq.core.config import WIDE_BLOCK
from tritonq.core.errors import InputError
from tritonq.introspect.tensor_parallel import wrapped_forward
from tritonq.nn.linear import Int8Linear, linear_around
from tritonq.nn.scaling import Scaling
from tritonq.nn.sharded import ShardedLinear, Split


def check_placement(name: str, module: Any, model: nn.Module) -> None:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import Shard

    weight = module.weight
    split = [placement for placement in weight.placements if not placement.is_replicate()]
    packed = wrapped_forward(module) is not None and [getattr(place, "dim", None) for place in split] == [0]
    fsdp_modules = (part for part in model.modules() if isinstance(part, FSDPModule))
    if any(child is module for part in fsdp_modules for child in part.modules()):
        cause = "is sharded by FSDP"
    elif len(split) > 1 or not (packed or all(type(placement) is Shard for placement in split)):
        cause = f"has the placements {weight.placements}"
    elif 0 in Split.of(weight).sizes:
        cause = "leaves a rank with no share"
    else:
        return
    raise InputError(
        f"the weight of layer {name!r} {cause}; only column-wise and row-wise tensor parallelism along one dimension "
        "of the mesh is supported, and `exclude` keeps a layer float"
    )


class ShardedSource(Source):
    clips = False
    in_place = True

    @property
    def _split(self) -> Split:
        return Split.of(self.module.weight)

    def widens(self) -> bool:
        return self._split.by_input and not any(size % WIDE_BLOCK for size in self._split.sizes)

    def weights(self) -> dict[str, Tensor]:
        return {"": self.module.weight.detach().full_tensor()[None]}

    def _whole(self, x: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        if not isinstance(x, DTensor) and x.shape[-1] != self.module.in_features:
            others, shape = [Replicate()] * self._split.mesh.ndim, (*x.shape[:-1], self.module.in_features)
            x = self._split.joined(x.contiguous(), others, Shard(x.dim() - 1), shape)
        return x.full_tensor() if isinstance(x, DTensor) else x

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        yield Input("", padding.rows(self._whole(first_input(args, kwargs))))

    def transform(self, rows: Tensor, scaling: Scaling) -> Tensor:
        rows = rows.float() if scaling.multiplier is None else rows * scaling.multiplier.to(rows.device)
        shares = rows.split(self._split.sizes, dim=1) if self._split.by_input else [rows]
        return torch.cat([Source.transform(self, share, scaling._replace(multiplier=None)) for share in shares], dim=1)

    def compare(
        self, scalings: Mapping[str, Scaling], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any, padding: Padding
    ) -> tuple[Tensor, Tensor]:
        """Compare as one unsharded layer, although a row-wise layer really has a scale for each token and shard."""
        (read,), whole = self.inputs(args, kwargs, padding), linear_around(self.weights()[""][0])
        return Int8Linear.with_scaling(whole, scalings[""])(read.rows), F.linear(read.rows, whole.weight)

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return ShardedLinear(self.module, scalings[""])
