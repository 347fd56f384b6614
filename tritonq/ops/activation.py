"""Activations with quantized input and output. The modules have checked the arguments."""

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core.config import QuantParams


def activation(
    x: Tensor,
    source: QuantParams,
    target: QuantParams,
    name: str | None,
    param: float = 0.0,
    slopes: Tensor | None = None,
) -> Tensor:
    """`x` may also be floats. A channels-last `x` stays so, unless there are `slopes`."""
    if slopes is None and x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        return _activation(x.detach().permute(0, 2, 3, 1), *source, *target, name, param, None).permute(0, 3, 1, 2)
    return _activation(x.detach(), *source, *target, name, param, slopes)


@torch.library.custom_op("tritonq::activation", mutates_args=())
def _activation(
    x: Tensor,
    x_scale: float,
    x_zero_point: int,
    scale: float,
    zero_point: int,
    name: str | None,
    param: float,
    slopes: Tensor | None,
) -> Tensor:
    if x.numel() == 0:
        return codes_like(x)
    grids = QuantParams(x_scale, x_zero_point), QuantParams(scale, zero_point)
    return backends.select(x.device).activation(x.contiguous(), *grids, name, param, slopes)


def codes_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int8)


_activation.register_fake(codes_like)
