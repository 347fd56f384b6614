"""out = q(activation(scale * (x - zero point))), from codes to codes.

It evaluates the epilogue's own functions. A table of the 256 results would have to be built and kept on the device for
each input scale.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.epilogue import activate
from tritonq.backends.triton.kernels.rounding import saturate_to_int8
from tritonq.backends.triton.tiling import rules
from tritonq.core.config import QuantParams, cdiv


@triton.jit
def activation_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    count: tl.tensor,
    stride_c: tl.tensor,
    x_scale: tl.tensor,
    x_zero: tl.tensor,
    out_inverse: tl.tensor,
    out_zero: tl.tensor,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = (tl.load(x_ptr + offs, offs < count).to(tl.float32) - x_zero) * x_scale
    if slopes_ptr is None:
        y = activate(y, ACTIVATION, PARAM)
    else:
        y = tl.where(y < 0.0, y * tl.load(slopes_ptr + offs // stride_c % CHANNELS), y)
    tl.store(out_ptr + offs, saturate_to_int8(y * out_inverse, tl.cast(out_zero, tl.int32)), offs < count)


def activation(
    x: Tensor,
    source: QuantParams,
    target: QuantParams,
    name: str | None,
    param: float,
    slopes: Tensor | None = None,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.activation`, for a contiguous `x` that is not empty."""
    out = runner.empty(x.shape, torch.int8, x.device)
    block = rules.elements_in_a_tile(launch.gpu_of(x.device), x.numel())
    channels, stride_c = (1, 1) if slopes is None else (len(slopes), math.prod(x.shape[2:]))
    runner.launch(
        activation_kernel,
        (cdiv(x.numel(), block),),
        x.device,
        *(x, out, slopes, x.numel(), stride_c, source.scale, float(source.zero_point)),
        *(1 / target.scale, float(target.zero_point), channels, name, param, block),
        enable_fp_fusion=False,
    )
    return out
