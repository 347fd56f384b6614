"""Convolution as an implicit GEMM, over the padded channels-last codes that `pixels` makes.

    rows      the output pixels of the whole batch: M = B * OH * OW
    columns   the N output channels of a group
    depth     K = KH * KW * C: the window's taps, and within each its channels

A row of the left operand is a window. It is never stored: its address is the window's corner plus an offset that
depends on k alone. The borders are in the codes already, so the loop has no mask for them, and every padding mode and
zero point is the same to it. Image sizes are not compile-time constants.
"""

import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.epilogue import Pointers, Rows, arguments, store_tile
from tritonq.backends.triton.kernels.tiles import (
    aligned,
    dot,
    launch_options,
    rolled,
    tile_corner,
    upright,
    weight_rows,
    zeros,
)
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue, Window, cdiv


@triton.jit
def locate(
    offs_m: tl.tensor,
    group: tl.tensor,
    sizes: tl.tuple,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's plane of the codes, its pixel in the output image, and its window's first pixel."""
    H, W, OW, PIXELS = sizes
    image, pixel = offs_m // PIXELS, offs_m % PIXELS
    plane = image * GROUPS + group
    return plane, pixel, (plane.to(tl.int64) * H + pixel // OW * STRIDE_H) * W + pixel % OW * STRIDE_W


@triton.jit(do_not_specialize=["M", "H", "W", "OW"])
def conv_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    M: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    OW: tl.tensor,
    PIXELS: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    GROUPS: tl.constexpr,
    KH: tl.constexpr,
    KW: tl.constexpr,
    STRIDE_H: tl.constexpr,
    STRIDE_W: tl.constexpr,
    DILATION_H: tl.constexpr,
    DILATION_W: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    K: tl.constexpr = KH * KW * C
    tile, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    start_m, start_n = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    offs_m, sizes = start_m + tl.arange(0, BLOCK_M), (H, W, OW, PIXELS)
    _, _, corners = locate(tl.minimum(offs_m, M - 1), group, sizes, STRIDE_H, STRIDE_W, GROUPS)
    x_rows = x_ptr + corners[:, None] * C
    w_rows, in_n = weight_rows(w_ptr + group.to(tl.int64) * N * K, start_n, N, K, BLOCK_N)

    acc = zeros(BLOCK_M, BLOCK_N)
    for k in range(0, rolled(K), BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)
        tap = offs_k // C
        # C is a multiple of 16, so no 16-byte copy straddles two taps.
        within = (tap // KW * DILATION_H * W + tap % KW * DILATION_W - tap) * C + offs_k
        within = tl.max_contiguous(tl.multiple_of(within, 16), 16)
        in_k = ((offs_k < K) | (K % BLOCK_K == 0))[None, :]
        x = tl.load(x_rows + within[None, :], mask=in_k, other=0)
        acc = dot(acc, x, tl.load(w_rows + offs_k[None, :], mask=in_n & in_k, other=0))

    plane, pixel, corners = locate(offs_m, group, sizes, STRIDE_H, STRIDE_W, GROUPS)
    numbers = plane.to(tl.int64) * PIXELS + pixel
    offsets = (offs_m.to(tl.int64) * GROUPS + group) * N if CHANNELS_LAST else plane.to(tl.int64) * N * PIXELS + pixel
    rows = Rows(offsets, corners if KH * KW == 1 else plane, numbers, offs_m < M)
    acc = upright(acc, BLOCK_M)
    if CHANNELS_LAST:
        store_tile(acc, rows, start_n, group * N, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)
    else:
        store_tile(acc, rows, start_n, group * N, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM, PIXELS)


def conv(
    x: Tensor,
    weight: Tensor,
    window: Window,
    epilogue: Epilogue,
    channels_last: bool,
    config: MatmulConfig,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.conv`, for operands that are not empty."""
    x, weight = aligned(x), aligned(weight)
    (batch, groups, height, width, channels), device = x.shape, x.device
    rows, columns = window.output((height, width))
    m, n = batch * rows * columns, len(weight) // groups
    shape = (batch, rows, columns, groups * n) if channels_last else (batch, groups * n, rows, columns)
    out = runner.empty(shape, epilogue.out_dtype, device)
    runner.launch(
        conv_kernel,
        (groups * cdiv(m, config.block_m) * cdiv(n, config.block_n),),
        device,
        *(x, weight, m, height, width, columns, rows * columns, *arguments(out, epilogue), n, channels, groups),
        *(*window.kernel, *window.stride, *window.dilation, channels_last),
        *(config.block_m, config.block_n, config.block_k, config.group_m),
        **launch_options(config, launch.gpu_of(device)),
    )
    return out
