"""Smooth, rotate and quantize rows in one launch, after a norm or a gate if there is one.

    u = x, or norm(x) * weight + bias, or activation(x) * up
    v = (u * multiplier) @ H                  x [M, K]; H is block-diagonal Hadamard, over K padded to WIDTH
    scale = max|v| / 127 per row, or static   [M]
    codes = round(v / scale) + zero point     [M, WIDTH], int8

A program keeps its rows in registers between finding the maximum and rounding, so it reads them once. From u on, each
step is the reference's fp32 operation in the reference's order, so without a norm or a gate the codes are equal
bit for bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.dependent import prefetch_vector, wait_for_inputs
from tritonq.backends.triton.kernels.epilogue import activate, group_rows
from tritonq.backends.triton.kernels.rotation import magnitude, rotate, scale_of
from tritonq.backends.triton.kernels.rounding import (
    load_zero_point,
    round_product_to_int8,
    round_to_int8,
    saturate_to_int8,
)
from tritonq.backends.triton.tiling.configs import QuantizeConfig
from tritonq.core.config import Prologue, Quantizer, cdiv

#: For a thread that holds more than 32 values. Without a limit, some versions of ptxas aim at 80 and spill.
_WIDE_ROW_REGISTERS = 128


class Source(NamedTuple):
    """The floats and all that goes with them, as one kernel argument."""

    x: tl.tensor
    up: tl.tensor
    multiplier: tl.tensor
    static_scale: tl.tensor
    zero_point: tl.tensor
    expert: tl.tensor
    norm_weight: tl.tensor
    norm_bias: tl.tensor
    stride_x: int
    stride_up: int
    group_rows: float | None  # the rows that share a norm's weight and bias; a float, so that no value compiles anew


class Recipe(NamedTuple):
    """The compile-time constants, as another."""

    norm: str | None
    eps: float
    offset: float
    gate: str | None
    param: float
    experts: int
    k: int
    width: int
    rotate: int  # stages of the rotation
    block_m: int
    block_k: int
    resident: bool


class _Vectors(NamedTuple):
    """What holds a value for each channel."""

    multiplier: tl.tensor
    norm_weight: tl.tensor
    norm_bias: tl.tensor


@triton.jit
def _read(ptrs: tl.tensor, offs_k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A chunk in fp32. It is 0 past K, and where there is no tensor."""
    if ptrs is None:
        values = 0.0
    else:
        values = tl.load(ptrs + offs_k, mask=offs_k < K, other=0.0)
        if values.dtype == tl.bfloat16:  # a conversion would take two instructions for the upper one of each pair
            values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        values = values.to(tl.float32)
    return values


@triton.jit
def _load(
    x_ptrs: tl.tensor,
    up_ptrs: tl.tensor,
    offs_k: tl.tensor,
    K: tl.constexpr,
    GATE: tl.constexpr,
    PARAM: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_M, BLOCK_K] of x in fp32, gated. It is 0 past K."""
    u = _read(x_ptrs, offs_k, K)
    if up_ptrs is not None:
        u = activate(u, GATE, PARAM) * _read(up_ptrs, offs_k, K)
    return u


@triton.jit
def _centred(u: tl.tensor, mean: tl.tensor, offs_k: tl.tensor, K: tl.constexpr, NORM: tl.constexpr) -> tl.tensor:
    return tl.where(offs_k < K, u - mean, 0.0) if NORM == "layer" else u


@triton.jit
def _chunks_of(vectors: _Vectors, offs_k: tl.tensor, K: tl.constexpr) -> tl.tuple:
    return (
        _read(vectors.multiplier, offs_k, K),
        _read(vectors.norm_weight, offs_k, K),
        _read(vectors.norm_bias, offs_k, K),
    )


@triton.jit
def _prepare(
    u: tl.tensor,
    factor: tl.tensor,
    vectors: _Vectors,
    values: tl.tuple,
    NORM: tl.constexpr,
    OFFSET: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    """From a centred chunk to v, short of the rotation's normalising factor. `values` are `_chunks_of` the vectors."""
    multiplier, weight, bias = values
    if NORM is not None:
        u *= factor
    if vectors.norm_weight is not None:
        u *= weight + OFFSET
    if vectors.norm_bias is not None:
        u += bias
    if vectors.multiplier is not None:
        u *= multiplier
    return rotate(u, ROTATE)


@triton.jit
def _higher(peaks: tl.tensor, v: tl.tensor) -> tl.tensor:
    """One instruction, as it takes the absolute value of an operand for free."""
    return tl.maximum(peaks, tl.abs(v), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _store(
    row_ptrs: tl.tensor,
    v: tl.tensor,
    inverse: tl.tensor,
    source: Source,
    in_batch: tl.tensor,
    offs_k: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if source.static_scale is not None:  # a row's own scale keeps it within +-127, so only this needs the clamp
        codes = saturate_to_int8(v * inverse, load_zero_point(source.zero_point))
    elif source.up is not None:  # this kernel is bound by its instructions, and a gate's last bits differ anyway
        codes = round_product_to_int8(v, inverse)
    else:
        codes = round_to_int8(v * inverse, 0)
    tl.store(row_ptrs + offs_k, codes, mask=in_batch[:, None] & (offs_k < WIDTH))


@triton.jit
def quantize_rows(
    source: Source, codes_ptr: tl.tensor, scales_ptr: tl.tensor, start_m: tl.tensor, M: tl.tensor, RECIPE: tl.constexpr
) -> None:
    NORM: tl.constexpr = RECIPE.norm
    EPS: tl.constexpr = RECIPE.eps
    OFFSET: tl.constexpr = RECIPE.offset
    GATE: tl.constexpr = RECIPE.gate
    PARAM: tl.constexpr = RECIPE.param
    K: tl.constexpr = RECIPE.k
    WIDTH: tl.constexpr = RECIPE.width
    ROTATE: tl.constexpr = RECIPE.rotate
    BLOCK_M: tl.constexpr = RECIPE.block_m
    BLOCK_K: tl.constexpr = RECIPE.block_k
    RESIDENT: tl.constexpr = RECIPE.resident
    CHUNKS: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K
    offs_m = start_m.to(tl.int64) + tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    in_batch, rows = offs_m < M, tl.minimum(offs_m, M - 1)[:, None]
    x_ptrs, codes_ptrs = source.x + rows * source.stride_x, codes_ptr + offs_m[:, None] * WIDTH
    up_ptrs = None if source.up is None else source.up + rows * source.stride_up
    multiplier_ptr = source.multiplier
    if source.expert is not None:
        multiplier_ptr += tl.minimum(tl.maximum(tl.load(source.expert + rows), 0), RECIPE.experts - 1) * K
    weight_ptr, bias_ptr = source.norm_weight, source.norm_bias
    if source.group_rows is not None:
        first = (rows.to(tl.int32) // tl.cast(source.group_rows, tl.int32)).to(tl.int64) * K
        weight_ptr += first
        if bias_ptr is not None:
            bias_ptr += first
    vectors = _Vectors(multiplier_ptr, weight_ptr, bias_ptr)

    sums, squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    peaks = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    if RESIDENT:  # the compiler drops the sums that NORM does not use
        EARLY: tl.constexpr = (
            CHUNKS <= 2
        )  # registers allow it, so the vectors arrive with the row and not after its norm
        loaded: tl.tuple = ()
        early: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            loaded = loaded + (_load(x_ptrs, up_ptrs, i * BLOCK_K + offs_k, K, GATE, PARAM),)  # noqa: RUF005
            if EARLY:
                early = early + (_chunks_of(vectors, i * BLOCK_K + offs_k, K),)  # noqa: RUF005
            sums += loaded[i]
        mean = tl.sum(sums, axis=1, keep_dims=True) / K if NORM == "layer" else 0.0
        for i in tl.static_range(CHUNKS):
            u = _centred(loaded[i], mean, i * BLOCK_K + offs_k, K, NORM)
            squares += u * u
        factor = 1.0 if NORM is None else tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / K + EPS)
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            u = _centred(loaded[i], mean, i * BLOCK_K + offs_k, K, NORM)
            values = early[i] if EARLY else _chunks_of(vectors, i * BLOCK_K + offs_k, K)
            v = _prepare(u, factor, vectors, values, NORM, OFFSET, ROTATE)
            peaks = _higher(peaks, v)
            chunks = chunks + (v,)  # noqa: RUF005 (Triton has no unpacking)
    else:
        if NORM == "layer":
            for k in range(0, WIDTH, BLOCK_K):
                sums += _load(x_ptrs, up_ptrs, k + offs_k, K, GATE, PARAM)
        mean = tl.sum(sums, axis=1, keep_dims=True) / K if NORM == "layer" else 0.0
        if NORM is not None:
            for k in range(0, WIDTH, BLOCK_K):
                u = _centred(_load(x_ptrs, up_ptrs, k + offs_k, K, GATE, PARAM), mean, k + offs_k, K, NORM)
                squares += u * u
        factor = 1.0 if NORM is None else tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / K + EPS)
        for k in range(0, WIDTH, BLOCK_K):
            u = _centred(_load(x_ptrs, up_ptrs, k + offs_k, K, GATE, PARAM), mean, k + offs_k, K, NORM)
            v = _prepare(u, factor, vectors, _chunks_of(vectors, k + offs_k, K), NORM, OFFSET, ROTATE)
            peaks = _higher(peaks, v)
    scale, inverse = scale_of(tl.max(magnitude(peaks), axis=1), source.static_scale, ROTATE)
    tl.store(scales_ptr + offs_m, scale, mask=in_batch)
    inverse = inverse[:, None]

    if RESIDENT:
        for i in tl.static_range(CHUNKS):
            _store(codes_ptrs, chunks[i], inverse, source, in_batch, i * BLOCK_K + offs_k, WIDTH)
    else:
        for k in range(0, WIDTH, BLOCK_K):
            u = _centred(_load(x_ptrs, up_ptrs, k + offs_k, K, GATE, PARAM), mean, k + offs_k, K, NORM)
            v = _prepare(u, factor, vectors, _chunks_of(vectors, k + offs_k, K), NORM, OFFSET, ROTATE)
            _store(codes_ptrs, v, inverse, source, in_batch, k + offs_k, WIDTH)


@triton.jit
def prefetch_vectors(source: Source, RECIPE: tl.constexpr) -> None:
    """They were last read a whole model ago. One program fetches them for all, while the kernel before still runs."""
    if tl.program_id(0) == 0:
        prefetch_vector(source.norm_weight, RECIPE.k)
        prefetch_vector(source.norm_bias, RECIPE.k)
        if source.expert is None:
            prefetch_vector(source.multiplier, RECIPE.k)


@triton.jit(do_not_specialize=["M"])
def quantize_kernel(
    source: Source,
    RECIPE: tl.constexpr,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    M: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    if DEPENDENT:
        prefetch_vectors(source, RECIPE)
    wait_for_inputs(DEPENDENT)
    quantize_rows(source, codes_ptr, scales_ptr, tl.program_id(0).to(tl.int64) * RECIPE.block_m, M, RECIPE)


def arguments(x: Tensor, quantizer: Quantizer, config: QuantizeConfig) -> tuple[Source, Recipe]:
    before, k = quantizer.prologue or Prologue(), x.shape[1]
    x, up = x if x.stride(1) == 1 else x.contiguous(), before.up
    up = up if up is None or up.stride(1) == 1 else up.contiguous()
    vectors = quantizer.multiplier, quantizer.scale, quantizer.zero_point, quantizer.expert, before.weight, before.bias
    experts = 1 if quantizer.multiplier is None else quantizer.multiplier.numel() // k
    source = Source(x, up, *vectors, x.stride(0), 0 if up is None else up.stride(0), group_rows(before.weight, len(x)))
    prologue = before.norm, before.eps, before.offset, before.gate, before.gate_param
    tile = config.block_m, max(config.block_k, 1 << quantizer.stages), config.resident
    return source, Recipe(*prologue, experts, k, quantizer.width, quantizer.stages, *tile)


def quantize(
    x: Tensor,
    quantizer: Quantizer,
    config: QuantizeConfig,
    runner: launch.Runner = launch.RUNNER,
    dependent: bool = False,
) -> tuple[Tensor, Tensor]:
    """`reference.quantize`, for an `x` that is not empty."""
    m, device = len(x), x.device
    codes = runner.empty((m, quantizer.width), torch.int8, device)
    scales = runner.empty((m,), torch.float32, device)
    is_wide = config.resident and config.block_m * quantizer.width > 32 * 32 * config.num_warps
    runner.launch(
        quantize_kernel,
        (cdiv(m, config.block_m),),
        device,
        *(*arguments(x, quantizer, config), codes, scales, m, dependent),
        launch_pdl=dependent,
        num_warps=config.num_warps,
        maxnreg=_WIDE_ROW_REGISTERS if is_wide else None,
        enable_fp_fusion=False,  # a fused multiply-add rounds once where the reference rounds twice
    )
    return codes, scales
