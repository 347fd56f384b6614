"""Activations and softmax, from codes to codes. The modules have checked the arguments."""

import torch
from torch import Tensor

from tritonq.config import Grid
from tritonq.ops import backend
from tritonq.ops.checks import as_rows


def activation(
    x: Tensor, source: Grid, target: Grid, name: str | None, param: float = 0.0, slopes: Tensor | None = None
) -> Tensor:
    """`x` may also be floats. A channels-last `x` stays so, unless there are `slopes`."""
    if slopes is None and x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last):
        return _activation(x.detach().permute(0, 2, 3, 1), *source, *target, name, param, None).permute(0, 3, 1, 2)
    return _activation(x.detach(), *source, *target, name, param, slopes)


def softmax(x: Tensor, source: Grid, target: Grid, dim: int) -> Tensor:
    return _softmax(x.movedim(dim, -1), source.scale, *target).movedim(-1, dim)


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
        return _like(x)
    grids = Grid(x_scale, x_zero_point), Grid(scale, zero_point)
    return backend.select(x.device).activation(x.contiguous(), *grids, name, param, slopes)


@torch.library.custom_op("tritonq::softmax", mutates_args=())
def _softmax(x: Tensor, x_scale: float, scale: float, zero_point: int) -> Tensor:
    if x.numel() == 0:
        return _like(x)
    rows = as_rows(x).contiguous()
    return backend.select(x.device).softmax(rows, Grid(x_scale), Grid(scale, zero_point)).view(x.shape)


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.int8)


_activation.register_fake(_like)
_softmax.register_fake(_like)
