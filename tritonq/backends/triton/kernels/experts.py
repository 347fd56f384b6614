"""out[s] = epilogue(x[s // FAN_OUT] @ weight[index[s]].T): one projection of every expert, in one grouped matmul.

A slot s is a token with one of the experts that it was routed to. The matmul gathers its rows of x and scatters its
rows of the output, so nothing is permuted in memory. The grid is sized for the worst routing, and the programs find
their own work, so the host never learns where the tokens went. Slots that name no expert form group E, and get zeros.

decode     up to 64 slots, one launch: a tile holds all of them, masked down to one expert's
grouped    more: a counting sort lists each expert's slots, and a program takes a tile of one list
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.epilogue import Pointers, Rows, arguments, store_tile
from tritonq.backends.triton.kernels.tiles import accumulate, aligned, launch_options, tile_corner, weight_rows
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import REGISTER_FILE
from tritonq.core.config import Epilogue, cdiv, next_power_of_2

_SORT_BLOCK = 2048


@triton.jit
def _groups(index_ptr: tl.tensor, slots: tl.tensor, S: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Each slot's expert; E if it names none, and E + 1 past the last slot."""
    index = tl.load(index_ptr + slots, mask=slots < S, other=0)
    return tl.where(slots < S, tl.where((index >= 0) & (index < E), index, E), E + 1).to(tl.int32)


@triton.jit(do_not_specialize=["S"])
def sort_kernel(
    index_ptr: tl.tensor, order_ptr: tl.tensor, ends_ptr: tl.tensor, S: tl.tensor, E: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program for each group puts its slots into `order`, after those of the groups before it. No atomics."""
    group = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, S, BLOCK):
        earlier += (_groups(index_ptr, start + tl.arange(0, BLOCK), S, E) < group).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, S, BLOCK):
        slots = start + tl.arange(0, BLOCK)
        in_group = (_groups(index_ptr, slots, S, E) == group).to(tl.int32)
        tl.store(order_ptr + end + tl.cumsum(in_group) - 1, slots, mask=in_group != 0)
        end += tl.sum(in_group)
    tl.store(ends_ptr + group, end)


@triton.jit
def _decode_tile(
    index_ptr: tl.tensor, tile: tl.tensor, S: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's group, its slots, and which of them count. With fewer slots than groups, tiles go by slot."""
    slots = tl.arange(0, BLOCK_M)
    groups = _groups(index_ptr, slots, S, E)
    group = tl.where(S > E, tile, tl.sum(tl.where(slots == tile, groups, 0)))
    first = tl.min(tl.where(groups == group, slots, BLOCK_M))
    return group, slots, groups == tl.where((S > E) | (first == tile), group, -1)


@triton.jit
def _sorted_tile(
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    tile: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's group, its slots, and which of them count. Each group starts on a new tile."""
    groups = tl.arange(0, BLOCK_E)
    ends = tl.load(ends_ptr + groups, mask=groups <= E, other=0)
    starts = tl.load(ends_ptr + groups - 1, mask=(groups > 0) & (groups <= E), other=0)
    tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
    within = tile - (tl.cumsum(tiles) - tiles)
    here = (within >= 0) & (within < tiles)
    places = tl.sum(tl.where(here, starts + within * BLOCK_M, 0)) + tl.arange(0, BLOCK_M)
    valid = places < tl.sum(tl.where(here, ends, 0))
    return tl.sum(tl.where(here, groups, 0)), tl.load(order_ptr + places, mask=valid, other=0), valid


@triton.jit(do_not_specialize=["S", "TILES"])
def experts_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    index_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    S: tl.tensor,
    TILES: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    FAN_OUT: tl.constexpr,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    tile, start_n = tile_corner(tl.program_id(0), TILES, N, 1, BLOCK_N, GROUP_M)
    if order_ptr is None:
        expert, slots, valid = _decode_tile(index_ptr, tile, S, E, BLOCK_M)
    else:
        expert, slots, valid = _sorted_tile(order_ptr, ends_ptr, tile, E, BLOCK_E, BLOCK_M)
    if tl.max(valid.to(tl.int32)) == 0:
        return
    rows = Rows(slots.to(tl.int64) * N, slots // FAN_OUT, slots, valid)
    if expert == E:
        offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        tl.store(ptrs.out + rows.out[:, None] + offs_n, 0.0, mask=valid[:, None] & (offs_n < N))
        return
    x_rows = x_ptr + rows.x.to(tl.int64)[:, None] * K
    w_rows, in_n = weight_rows(w_ptr + expert.to(tl.int64) * N * K, start_n, N, K, BLOCK_N)
    acc = accumulate(x_rows, valid[:, None], w_rows, in_n, 0, K, BLOCK_K, 1)
    store_tile(acc, rows, start_n, expert * N, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)


def experts(
    x: Tensor,
    weight: Tensor,
    index: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.experts`, for operands that are not empty."""
    x, weight, index = aligned(x), aligned(weight), index.contiguous()
    slots, (count, n, k), device = len(index), weight.shape, x.device
    gpu = launch.gpu_of(device)
    groups = count + 1
    out = runner.empty((slots, n), epilogue.out_dtype, device)
    if config.variant == "decode":
        assert slots <= config.block_m, "the decode kernel holds all slots in one tile"
        order, ends, tiles = None, None, min(slots, groups)
    else:
        order, ends = runner.empty((slots,), torch.int32, device), runner.empty((groups,), torch.int32, device)
        runner.launch(
            sort_kernel, (groups,), device, index, order, ends, slots, count, _SORT_BLOCK, enable_fp_fusion=False
        )
        tiles = min(slots, slots // config.block_m + groups)
    options = launch_options(config, gpu)
    if not gpu.mma_reads_shared_memory:  # with the operands in registers, gathered rows leave no room for two programs
        options["maxnreg"] = min(REGISTER_FILE // (32 * config.num_warps), 255)
    runner.launch(
        experts_kernel,
        (tiles * cdiv(n, config.block_n),),
        device,
        *(x, weight, index, order, ends, slots, tiles, *arguments(out, epilogue), slots // len(x), count, n, k),
        *(next_power_of_2(groups), config.block_m, config.block_n, config.block_k, config.group_m),
        **options,
    )
    return out
