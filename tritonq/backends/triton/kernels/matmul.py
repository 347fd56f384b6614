"""out = epilogue(x @ weight.T), for int8 x [M, K] and weight [N, K], accumulated exactly in int32.

grouped      many rows: a program per tile, ordered so that neighbours share operands in L2; or several, which split K
persistent   many rows on sm_90 and later: a program per SM, whose TMA loads run ahead into its next tile

The variants for few rows are in `decode`, and those in Gluon are in `hopper`.
N and K are compile-time constants, so even shapes carry no masks. M is not, so lengths with one tile share a binary.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels import counters
from tritonq.backends.triton.kernels.decode import decode
from tritonq.backends.triton.kernels.epilogue import Pointers, arguments, packed_rows, store_tile
from tritonq.backends.triton.kernels.split import scratch, store_sum
from tritonq.backends.triton.kernels.tiles import (
    accumulate,
    aligned,
    launch_options,
    row_pointers,
    tile_corner,
    weight_rows,
)
from tritonq.backends.triton.tiling.configs import FEW_ROWS, GLUON, MatmulConfig
from tritonq.core.config import Epilogue, cdiv


@triton.jit(do_not_specialize=["M"])
def grouped_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0), 0 if SPLIT_K == 1 else tl.program_id(1)
    if SPLIT_K > 1:
        counters.join(counters_ptr + tile)
    start_m, start_n = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    x_rows, in_m = row_pointers(x_ptr, start_m, M, K, BLOCK_M)
    w_rows, in_n = weight_rows(w_ptr, start_n, N, K, BLOCK_N)
    acc = accumulate(x_rows, in_m, w_rows, in_n, split * BLOCK_K, K, BLOCK_K, SPLIT_K)
    rows = packed_rows(start_m, M, N, BLOCK_M)
    store_sum(acc, partials_ptr, counters_ptr, rows, start_n, N, N % BLOCK_N == 0, SPLIT_K, ptrs, ACTIVATION, PARAM)


@triton.jit(do_not_specialize=["M"])
def persistent_kernel(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    # The epilogue counts tiles for itself. Sharing the loop's counter would tie it to the loads, which run ahead.
    stored = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), PROGRAMS, flatten=True):
        start_m, start_n = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for k in range(0, K, BLOCK_K):  # TMA fills what lies outside a matrix with zeros
            acc = tl.dot(x_desc.load([start_m, k]), tl.trans(w_desc.load([start_n, k])), acc, out_dtype=tl.int32)
        out_m, out_n = tile_corner(stored, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        store_tile(acc, packed_rows(out_m, M, N, BLOCK_M), out_n, 0, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)
        stored += PROGRAMS


def matmul(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig,
    runner: launch.Runner = launch.RUNNER,
    dependent: bool = False,
) -> Tensor:
    """`reference.matmul`, for operands that are not empty. Only the variants for few rows can be `dependent`."""
    x, weight = aligned(x), aligned(weight)
    if config.variant in FEW_ROWS:
        return decode(x, weight, epilogue, config, runner, dependent)
    if config.variant in GLUON:
        from tritonq.backends.triton.kernels import hopper  # Gluon is experimental, so it is imported only here

        return hopper.matmul(x, weight, epilogue, config, runner)
    (m, k), n, device = x.shape, len(weight), x.device
    gpu = launch.gpu_of(device)
    _, block_m, block_n, block_k, *_ = config
    out = runner.empty((m, n), epilogue.out_dtype, device)
    rest = (m, *arguments(out, epilogue), n, k, block_m, block_n, block_k, config.group_m)
    tiles, options = cdiv(m, block_m) * cdiv(n, block_n), launch_options(config, gpu)
    if config.variant == "grouped":
        operands = (x, weight, *scratch(tiles, config, runner, device))
        runner.launch(grouped_kernel, (tiles, config.split_k), device, *operands, *rest, config.split_k, **options)
    else:
        x_desc = TensorDescriptor(x, [m, k], [k, 1], [block_m, block_k])
        w_desc = TensorDescriptor(weight, [n, k], [k, 1], [block_n, block_k])
        grid = (min(tiles, gpu.sm_count),)
        runner.launch(persistent_kernel, grid, device, x_desc, w_desc, *rest, gpu.sm_count, **options)
    return out
