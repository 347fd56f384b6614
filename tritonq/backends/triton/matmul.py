"""out = epilogue(x @ weight.T), for int8 x [M, K] and weight [N, K], accumulated exactly in int32.

grouped      many rows: a program per tile, ordered so that neighbours share operands in L2
persistent   many rows on sm_90 and later: a program per SM, whose TMA loads run ahead into its next tile
decode       1 to 64 rows: narrow, deep tiles that stream the weights, with K split when the tiles are too few

N and K are compile-time constants, so even shapes carry no masks. M is not, so a new length compiles nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonq.backends.triton import launch
from tritonq.backends.triton.epilogue import Pointers, arguments, packed_rows, store_tile
from tritonq.backends.triton.tiles import accumulate, aligned, launch_options, row_pointers, tile_corner, weight_rows
from tritonq.backends.triton.tiling import keys, rules
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue, cdiv


@triton.jit(do_not_specialize=["M"])
def grouped_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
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
) -> None:
    start_m, start_n = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M)
    x_rows, in_m = row_pointers(x_ptr, start_m, M, K, BLOCK_M)
    w_rows, in_n = weight_rows(w_ptr, start_n, N, K, BLOCK_N)
    acc = accumulate(x_rows, in_m, w_rows, in_n, 0, K, BLOCK_K, 1)
    store_tile(acc, packed_rows(start_m, M, N, BLOCK_M), start_n, 0, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)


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


@triton.jit(do_not_specialize=["M"])
def decode_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    start_n = tl.program_id(0) * BLOCK_N
    start_k = 0 if SPLIT_K == 1 else tl.program_id(1) * BLOCK_K
    x_rows, in_m = row_pointers(x_ptr, 0, M, K, BLOCK_M)
    w_rows, in_n = weight_rows(w_ptr, start_n, N, K, BLOCK_N)
    acc = accumulate(x_rows, in_m, w_rows, in_n, start_k, K, BLOCK_K, SPLIT_K)
    if SPLIT_K == 1:
        store_tile(acc, packed_rows(0, M, N, BLOCK_M), start_n, 0, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)
    else:
        tl.store(_partial_ptrs(partials_ptr, tl.program_id(1), BLOCK_M, BLOCK_N, SPLIT_K), acc)


@triton.jit
def _partial_ptrs(
    partials_ptr: tl.tensor, split: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """This program's tile in the int32 workspace [tiles, SPLIT_K, BLOCK_M, BLOCK_N]."""
    corner = (tl.program_id(0).to(tl.int64) * SPLIT_K + split) * (BLOCK_M * BLOCK_N)
    return partials_ptr + corner + tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]


@triton.jit(do_not_specialize=["M"])
def reduce_kernel(
    partials_ptr: tl.tensor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    """Add up a split K. A second launch needs no atomics and no zeroed memory."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for split in tl.static_range(SPLIT_K):
        acc += tl.load(_partial_ptrs(partials_ptr, split, BLOCK_M, BLOCK_N, SPLIT_K))
    store_tile(
        acc, packed_rows(0, M, N, BLOCK_M), tl.program_id(0) * BLOCK_N, 0, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM
    )


def matmul(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig | None = None,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.matmul`, for operands that are not empty."""
    x, weight = aligned(x), aligned(weight)
    (m, k), n = x.shape, weight.shape[0]
    device = x.device
    gpu = launch.gpu_of(device)
    if config is None:
        key, by_rule = keys.matmul_key(gpu, m, n, k, epilogue), rules.matmul_config(gpu, m, n, k)
        return launch.tuned(gpu, key, by_rule, lambda chosen: matmul(x, weight, epilogue, chosen, runner))
    variant, block_m, block_n, block_k, _, _, split_k, group_m = config
    out = runner.empty((m, n), epilogue.out_dtype, device)
    finish = (m, *arguments(out, epilogue), n)
    tile = (k, block_m, block_n, block_k)
    options = launch_options(config, gpu)
    tiles = cdiv(m, block_m) * cdiv(n, block_n)

    if variant == "grouped":
        runner.launch(grouped_kernel, (tiles,), device, x, weight, *finish, *tile, group_m, **options)
    elif variant == "persistent":
        x_desc = TensorDescriptor(x, [m, k], [k, 1], [block_m, block_k])
        w_desc = TensorDescriptor(weight, [n, k], [k, 1], [block_n, block_k])
        grid = (min(tiles, gpu.sm_count),)
        runner.launch(persistent_kernel, grid, device, x_desc, w_desc, *finish, *tile, group_m, gpu.sm_count, **options)
    else:
        assert m <= block_m, "the decode kernel holds all rows in one tile"
        partials = None
        if split_k > 1:
            partials = runner.empty((tiles, split_k, block_m, block_n), torch.int32, device)
        runner.launch(decode_kernel, (tiles, split_k), device, x, weight, partials, *finish, *tile, split_k, **options)
        if split_k > 1:
            runner.launch(reduce_kernel, (tiles,), device, partials, *finish, block_m, block_n, split_k, **options)
    return out
