"""Softmax with quantized input and output. The module has checked the arguments."""

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core.config import QuantParams
from tritonq.ops.activation import codes_like
from tritonq.ops.checks import as_rows


def softmax(x: Tensor, source: QuantParams, target: QuantParams, dim: int) -> Tensor:
    return _softmax(x.movedim(dim, -1), source.scale, *target).movedim(-1, dim)


@torch.library.custom_op("tritonq::softmax", mutates_args=())
def _softmax(x: Tensor, x_scale: float, scale: float, zero_point: int) -> Tensor:
    if x.numel() == 0:
        return codes_like(x)
    rows = as_rows(x).contiguous()
    return backends.select(x.device).softmax(rows, QuantParams(x_scale), QuantParams(scale, zero_point)).view(x.shape)


_softmax.register_fake(codes_like)
