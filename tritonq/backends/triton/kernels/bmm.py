"""out[b] = epilogue(x[b] @ weight[b].T), for int8 x [B, M, K] and weight [B, N, K].

In attention N or K is the length of the sequence, so no size is a compile-time constant here.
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
    row_pointers,
    tile_corner,
    upright,
    zeros,
)
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue, cdiv


@triton.jit(do_not_specialize=["M"])
def bmm_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    item = (tl.program_id(0) // tiles).to(tl.int64)
    start_m, start_n = tile_corner(tl.program_id(0) % tiles, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    x_rows, in_m = row_pointers(x_ptr + item * M * K, start_m, M, K, BLOCK_M)
    w_rows, in_n = row_pointers(w_ptr + item * N * K, start_n, N, K, BLOCK_N)
    acc = zeros(BLOCK_M, BLOCK_N)
    for k in range(0, K, BLOCK_K):
        offs_k = k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_rows + offs_k, mask=in_m & (offs_k < K), other=0)
        acc = dot(acc, x, tl.load(w_rows + offs_k, mask=in_n & (offs_k < K), other=0))
    offs_m = start_m + tl.arange(0, BLOCK_M)
    numbers = item * M + offs_m
    rows = Rows(numbers * N, numbers, numbers, offs_m < M)
    store_tile(upright(acc, BLOCK_M), rows, start_n, item * N, N, False, ptrs, ACTIVATION, PARAM)


def bmm(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.bmm`, for operands that are not empty."""
    x, weight = aligned(x), aligned(weight)
    (batch, m, k), n, device = x.shape, weight.shape[1], x.device
    out = runner.empty((batch, m, n), epilogue.out_dtype, device)
    runner.launch(
        bmm_kernel,
        (batch * cdiv(m, config.block_m) * cdiv(n, config.block_n),),
        device,
        *(x, weight, m, n, k, *arguments(out, epilogue)),
        *(config.block_m, config.block_n, config.block_k, config.group_m),
        **launch_options(config, launch.gpu_of(device)),
    )
    return out
