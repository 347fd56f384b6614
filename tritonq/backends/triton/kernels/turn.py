"""The norms and the rotary embedding of queries and keys, in one pass, for an attention that PyTorch computes."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels import norm
from tritonq.backends.triton.kernels.heads import Recipe, apply_rope, load_heads
from tritonq.core.attention import Attention
from tritonq.core.config import next_power_of_2

_TILE_VALUES = 1024


@triton.jit
def _copy_heads(
    row_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    NORM: tl.constexpr,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    position: tl.tensor,
    HEADS: tl.constexpr,
    RECIPE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = RECIPE.size
    BLOCK_H: tl.constexpr = RECIPE.block_n
    offs_d, one_row = tl.arange(0, RECIPE.block_d)[None, :], tl.zeros((1, 1), tl.int32)
    for first in range(0, HEADS, BLOCK_H):
        heads = first + tl.arange(0, BLOCK_H)[:, None]
        x = load_heads(row_ptr + one_row, heads, one_row == 0, weight_ptr, bias_ptr, NORM, RECIPE)
        x = apply_rope(x, cos_ptr, sin_ptr, position, one_row == 0, RECIPE)
        tl.store(out_ptr + heads * SIZE + offs_d, x.to(out_ptr.dtype.element_ty), offs_d < SIZE)


@triton.jit(do_not_specialize=["rotary_rows"])
def turn_kernel(
    qkv_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    rotary_rows: tl.tensor,
    query_weight_ptr: tl.tensor,
    query_bias_ptr: tl.tensor,
    QUERY_NORM: tl.constexpr,
    key_weight_ptr: tl.tensor,
    key_bias_ptr: tl.tensor,
    KEY_NORM: tl.constexpr,
    RECIPE: tl.constexpr,
) -> None:
    """A program takes one token."""
    HEADS: tl.constexpr = RECIPE.kv_heads * RECIPE.group
    NEW: tl.constexpr = 0 if RECIPE.is_cross else RECIPE.kv_heads
    KEYS: tl.constexpr = HEADS * RECIPE.size
    VALUES: tl.constexpr = KEYS + NEW * RECIPE.size
    start, position = tl.program_id(0).to(tl.int64) * (VALUES + NEW * RECIPE.size), tl.program_id(0) % rotary_rows
    x, out = qkv_ptr + start, out_ptr + start
    _copy_heads(x, out, query_weight_ptr, query_bias_ptr, QUERY_NORM, cos_ptr, sin_ptr, position, HEADS, RECIPE)
    _copy_heads(x + KEYS, out + KEYS, key_weight_ptr, key_bias_ptr, KEY_NORM, cos_ptr, sin_ptr, position, NEW, RECIPE)
    _copy_heads(x + VALUES, out + VALUES, None, None, None, None, None, position, NEW, RECIPE)


def turn(
    qkv: Tensor, spec: Attention, cos: Tensor | None, sin: Tensor | None, runner: launch.Runner = launch.RUNNER
) -> Tensor:
    """`core.attention.turn`, for contiguous tensors that are not empty."""
    out, block_d = runner.empty(tuple(qkv.shape), qkv.dtype, qkv.device), max(next_power_of_2(spec.size), 16)
    recipe = Recipe(
        spec.kv_heads,
        spec.heads // spec.kv_heads,
        spec.size,
        entry=spec.size,
        rotate=0,
        rotary_dim=0 if cos is None else cos.shape[2],
        turns_pairs=spec.turns_pairs,
        window=0,
        soft_cap=0.0,
        block_d=block_d,
        block_n=math.gcd(spec.kv_heads, max(_TILE_VALUES // block_d, 1)),  # here, the heads in a step of the loop
        is_cross=spec.is_cross,
    )
    runner.launch(
        turn_kernel,
        (qkv.shape[:2].numel(),),
        qkv.device,
        *(qkv, out, cos, sin, 1 if cos is None else cos.shape[:2].numel()),
        *(*norm.arguments(spec.query_norm), *norm.arguments(spec.key_norm), recipe),
        num_warps=4,
        maxnreg=128,  # or some versions of ptxas aim at 48, and spill
        enable_fp_fusion=True,
    )
    return out
