"""The steps of attention that concern single heads: making a query or key, and writing and reading the cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritonq.backends.triton.kernels.norm import normalized
from tritonq.backends.triton.kernels.rotation import magnitude, rotate, scale_of
from tritonq.backends.triton.kernels.rounding import round_to_int8


class Recipe(NamedTuple):
    """The compile-time constants of the attention kernel, as one argument."""

    kv_heads: int
    group: int  # query heads for each of those
    size: int
    entry: int  # the elements of a head in the cache
    rotate: int  # the stages of an int8 cache's rotation
    rotary_dim: int
    turns_pairs: bool
    window: int
    soft_cap: float
    block_d: int  # `size`, padded to a power of two
    block_n: int  # the keys in a step of the loop
    is_cross: bool


@triton.jit
def load_heads(
    row_ptrs: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    NORM: tl.constexpr,
    RECIPE: tl.constexpr,
) -> tl.tensor:
    """One head from each of the rows, as fp32 [rows, block_d], after its norm."""
    SIZE: tl.constexpr = RECIPE.size
    offs_d = tl.arange(0, RECIPE.block_d)[None, :]
    channels, present = heads * SIZE + offs_d, valid & (offs_d < SIZE)
    x = tl.load(row_ptrs + channels, present, 0.0).to(tl.float32)
    if NORM is not None:
        WIDTH: tl.constexpr = NORM.width
        if WIDTH == SIZE:
            x = normalized(x, offs_d, offs_d < SIZE, weight_ptr, bias_ptr, NORM)
        else:  # it spans all heads
            squares = tl.zeros((row_ptrs.shape[0], 256), tl.float32)
            for start in range(0, WIDTH, 256):
                offs = start + tl.arange(0, 256)[None, :]
                part = tl.load(row_ptrs + offs, valid & (offs < WIDTH), 0.0).to(tl.float32)
                squares += part * part
            total = tl.sum(squares, axis=1, keep_dims=True)
            x = normalized(x, channels, channels < WIDTH, weight_ptr, bias_ptr, NORM, total)
    return tl.where(present, x, 0.0)


@triton.jit
def apply_rope(
    x: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, rows: tl.tensor, valid: tl.tensor, RECIPE: tl.constexpr
) -> tl.tensor:
    """The rotary embedding, from these `rows` of its tables."""
    DIM: tl.constexpr = RECIPE.rotary_dim
    PAIRS: tl.constexpr = RECIPE.turns_pairs
    if cos_ptr is not None:
        offs_d = tl.arange(0, RECIPE.block_d)[None, :]
        other = offs_d ^ 1 if PAIRS else (offs_d + DIM // 2) % DIM
        partner = tl.gather(x, tl.broadcast_to(other, x.shape), 1)
        cos = tl.load(cos_ptr + rows * DIM + offs_d, valid & (offs_d < DIM), 0.0).to(tl.float32)
        sin = tl.load(sin_ptr + rows * DIM + offs_d, valid & (offs_d < DIM), 0.0).to(tl.float32)
        x = tl.where(offs_d < DIM, x * cos + tl.where(offs_d < other, -partner, partner) * sin, x)
    return x


@triton.jit
def rotated(x: tl.tensor, RECIPE: tl.constexpr) -> tl.tensor:
    """Into the basis of an int8 cache, or back. For a float cache it does nothing."""
    ROTATE: tl.constexpr = RECIPE.rotate
    return rotate(x, ROTATE) * 0.5 ** (ROTATE / 2)


@triton.jit
def _scale_pointers(entry_ptrs: tl.tensor, RECIPE: tl.constexpr) -> tl.tensor:
    return (entry_ptrs + RECIPE.size).to(tl.pointer_type(tl.float32), bitcast=True)


@triton.jit
def store_entries(entry_ptrs: tl.tensor, x: tl.tensor, valid: tl.tensor, RECIPE: tl.constexpr) -> None:
    """Write a head to each of the cache's entries [rows]: as floats, or as `core.attention.encode` does."""
    offs_d = tl.arange(0, RECIPE.block_d)[None, :]
    if entry_ptrs.dtype.element_ty == tl.int8:
        x = rotated(x, RECIPE)
        scale, inverse = scale_of(tl.max(magnitude(x), axis=1), None, 0)
        tl.store(_scale_pointers(entry_ptrs, RECIPE), scale, valid)
        stored = round_to_int8(x * inverse[:, None], 0)
    else:
        stored = x.to(entry_ptrs.dtype.element_ty)
    tl.store(entry_ptrs[:, None] + offs_d, stored, valid[:, None] & (offs_d < RECIPE.size))


@triton.jit
def load_entries(entry_ptrs: tl.tensor, valid: tl.tensor, RECIPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The cache's entries as they are stored, [keys, block_d], and their scales [1, keys]."""
    offs_d = tl.arange(0, RECIPE.block_d)[None, :]
    entries = tl.load(entry_ptrs[:, None] + offs_d, valid[:, None] & (offs_d < RECIPE.size), 0.0)
    if entry_ptrs.dtype.element_ty == tl.int8:
        scales = tl.load(_scale_pointers(entry_ptrs, RECIPE), valid, 0.0)[None, :]
    else:
        scales = 1.0
    return entries, scales
