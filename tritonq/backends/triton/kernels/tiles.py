"""What the int8 products share: the order of their tiles, the loop over K, and their launch options."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu


@triton.jit
def tile_corner(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles are numbered down the columns of a band of GROUP_M rows, then band by band."""
    band = GROUP_M * ((N + BLOCK_N - 1) // BLOCK_N)
    top = tile // band * GROUP_M
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, GROUP_M)
    return (top + tile % band % height) * BLOCK_M, tile % band // height * BLOCK_N


@triton.jit
def row_pointers(
    ptr: tl.tensor, start: tl.tensor, count: tl.tensor, K: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[BLOCK, 1] pointers to the rows from `start` on, of a packed matrix [count, K], and which of them exist."""
    offs = tl.arange(0, BLOCK)[:, None]
    # The tile's corner is a 64-bit offset. Offsets within it stay below 256 * K, which fits 32 bits.
    return ptr + tl.cast(start, tl.int64) * K + offs * K, offs < count - start


@triton.jit
def dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    """`acc + x @ w.T`, held transposed if x has under 64 rows.

    The tensor cores want 64 rows (wgmma) or 16 (mma.sync) on one side and take 8 on the other, so with few tokens the
    weights go on the long side.
    """
    if x.shape[0] < 64:
        acc = tl.dot(w, tl.trans(x), acc, out_dtype=tl.int32)
    else:
        acc = tl.dot(x, tl.trans(w), acc, out_dtype=tl.int32)
    return acc


@triton.jit
def zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """What `dot` starts from."""
    return tl.zeros((BLOCK_N, BLOCK_M), tl.int32) if BLOCK_M < 64 else tl.zeros((BLOCK_M, BLOCK_N), tl.int32)


@triton.jit
def upright(acc: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """What `dot` gave, as [BLOCK_M, BLOCK_N]."""
    return tl.trans(acc) if BLOCK_M < 64 else acc


@triton.jit
def rolled(K: tl.constexpr) -> tl.tensor:
    """K, as a loop's bound that the compiler cannot see. It would unroll a short loop whole, and then spill."""
    return K * tl.num_programs(2)


@triton.jit
def weight_rows(
    w_ptr: tl.tensor, start_n: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`row_pointers`, with a mask that the compiler drops if the tiles fit N."""
    w_rows, in_n = row_pointers(w_ptr, start_n, N, K, BLOCK_N)
    return w_rows, in_n | (N % BLOCK_N == 0)


@triton.jit
def accumulate(
    x_rows: tl.tensor,
    in_m: tl.tensor,
    w_rows: tl.tensor,
    in_n: tl.tensor,
    start_k: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """A [BLOCK_M, BLOCK_N] tile of x @ weight.T, over every SPLIT_K-th block of K from start_k on.

    `x_rows` [BLOCK_M, 1] and `w_rows` [BLOCK_N, 1] point to the rows, which may lie anywhere.
    """
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    BLOCK_N: tl.constexpr = w_rows.shape[0]
    STEP: tl.constexpr = BLOCK_K * SPLIT_K
    offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    x_ptrs, w_ptrs = x_rows + offs_k, w_rows + offs_k

    acc = zeros(BLOCK_M, BLOCK_N)
    for k in range(0, rolled(K), STEP):
        in_k = (offs_k < K - k) | (K % STEP == 0)
        x = tl.load(x_ptrs + k, mask=in_m & in_k, other=0)
        acc = dot(acc, x, tl.load(w_ptrs + k, mask=in_n & in_k, other=0))
    return upright(acc, BLOCK_M)


def aligned(codes: Tensor) -> Tensor:
    """`codes` with packed rows that start on 16 bytes. Without that, async copies decay to loads of single bytes."""
    if codes.shape[-1] % 16:
        return F.pad(codes, (0, -codes.shape[-1] % 16)).contiguous()
    if codes.is_contiguous() and codes.data_ptr() % 16 == 0:
        return codes
    return codes.clone(memory_format=torch.contiguous_format)


def launch_options(config: MatmulConfig, gpu: Gpu) -> dict[str, Any]:
    return {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "maxnreg": config.max_registers(gpu),
        "enable_fp_fusion": True,
    }
