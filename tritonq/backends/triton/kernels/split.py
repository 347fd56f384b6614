"""Split K among several programs, for a matmul with too few tiles to fill the GPU.

Each program stores its int32 sums, and the last of a tile's programs to finish adds them up and runs the epilogue.
Integer sums are exact, so the order does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels import counters
from tritonq.backends.triton.kernels.epilogue import Pointers, Rows, store_tile
from tritonq.backends.triton.kernels.tiles import rolled
from tritonq.backends.triton.tiling.configs import MatmulConfig


@triton.jit
def store_sum(
    acc: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    rows: Rows,
    start_n: tl.tensor,
    N: tl.constexpr,
    EVEN: tl.constexpr,
    SPLIT_K: tl.constexpr,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
) -> None:
    """`store_tile` for the sum of a tile's parts. The grid is (tiles, parts); all have joined their counters."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    if SPLIT_K == 1:
        store_tile(acc, rows, start_n, 0, N, EVEN, ptrs, ACTIVATION, PARAM)
    else:
        AREA: tl.constexpr = BLOCK_M * BLOCK_N
        tile, in_m = tl.program_id(0), rows.valid[:, None]
        offsets = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        partials = partials_ptr + tile.to(tl.int64) * (SPLIT_K * AREA) + offsets
        tl.store(partials + tl.program_id(1) * AREA, acc, in_m)
        if counters.count(counters_ptr + tile, SPLIT_K, "acq_rel") == SPLIT_K - 1:
            whole = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
            if AREA <= 2048:  # registers hold all the parts, so their loads overlap
                for part in tl.static_range(SPLIT_K):
                    whole += tl.load(partials + part * AREA, in_m, 0, cache_modifier=".cg")
            else:
                for part in range(0, rolled(SPLIT_K)):
                    whole += tl.load(partials + part * AREA, in_m, 0, cache_modifier=".cg")
            store_tile(whole, rows, start_n, 0, N, EVEN, ptrs, ACTIVATION, PARAM)


def scratch(
    tiles: int, config: MatmulConfig, runner: launch.Runner, device: torch.device, more_counters: int = 0
) -> tuple[Tensor | None, Tensor | None]:
    """The partial sums, and a counter for each tile with `more_counters` after them. None for what is not needed."""
    partials = counts = None
    if config.split_k > 1:
        partials = runner.empty((tiles, config.split_k, config.block_m, config.block_n), torch.int32, device)
    if config.split_k > 1 or more_counters:
        counts = runner.empty((tiles + more_counters,), torch.int64, device)
    return partials, counts
