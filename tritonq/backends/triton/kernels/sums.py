"""The sums of codes that zero points call for: over each row of a matrix, or under each window of a convolution."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.conv import locate
from tritonq.backends.triton.tiling import rules
from tritonq.core.config import Window, cdiv, next_power_of_2


@triton.jit(do_not_specialize=["M", "H", "W", "OW", "PIXELS"])
def sums_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    zero_ptr: tl.tensor,
    zero: tl.tensor,
    M: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    OW: tl.tensor,
    PIXELS: tl.tensor,
    C: tl.tensor,
    KH: tl.constexpr,
    KW: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    _, _, corners = locate(tl.minimum(offs_m, M - 1), 0, (H, W, OW, PIXELS), STRIDE_H, STRIDE_W, 1)
    sums = tl.zeros((BLOCK_M, BLOCK_C), tl.int32)
    for tap in range(KH * KW):
        rows = x_ptr + (corners + tap // KW * DILATION_H * W + tap % KW * DILATION_W)[:, None] * C
        for start in range(0, C, BLOCK_C):
            offs_c = start + tl.arange(0, BLOCK_C)[None, :]
            sums += tl.load(rows + offs_c, offs_c < C, 0).to(tl.int32)
    shift = tl.cast(zero, tl.int32) if zero_ptr is None else tl.load(zero_ptr + offs_m, offs_m < M)
    tl.store(out_ptr + offs_m, tl.sum(sums, axis=1) - KH * KW * C * shift, offs_m < M)


def sums(
    x: Tensor,
    zero_point: Tensor | int | None = None,
    window: Window | None = None,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.sums`, for an `x` that is not empty. A row of a matrix counts as an image of one pixel."""
    size, shape = (1, 1), tuple(x.shape[:-1])
    if window is not None:
        size, shape = (shape[2], shape[3]), (*shape[:2], *window.output(shape[2:]))
    window = window or Window((1, 1))
    out, (rows, columns), channels = runner.empty(shape, torch.int32, x.device), window.output(size), x.shape[-1]
    block_c = min(next_power_of_2(channels), 1024)
    block_m = cdiv(rules.elements_in_a_tile(launch.gpu_of(x.device), x.numel()), block_c)
    zero = (zero_point, 0.0) if isinstance(zero_point, Tensor) else (None, float(zero_point or 0))
    runner.launch(
        sums_kernel,
        (cdiv(out.numel(), block_m),),
        x.device,
        *(x.contiguous(), out, *zero, out.numel(), *size, columns, rows * columns, channels),
        *(*window.kernel, *window.stride, *window.dilation, block_m, block_c),
        enable_fp_fusion=False,
    )
    return out
