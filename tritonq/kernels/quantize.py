"""Smooth, rotate and quantize rows in one launch.

    v = (x * multiplier) @ H                  x [M, K]; H is block-diagonal Hadamard, over K padded to WIDTH
    scale = max|v| / 127 per row, or static   [M]
    codes = round(v / scale) + zero point     [M, WIDTH], int8

A program keeps its rows in registers between finding the maximum and rounding, so it reads them once. Each step is
the reference's fp32 operation in the reference's order, so the codes are equal bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.config import BLOCK, MIN_SCALE, Quantizer, cdiv
from tritonq.kernels import launch
from tritonq.kernels.rounding import round_to_int8, saturate_to_int8
from tritonq.tuning import keys, rules
from tritonq.tuning.configs import QuantizeConfig

_STAGES = tl.constexpr(BLOCK.bit_length() - 1)
_NORM = tl.constexpr(BLOCK**-0.5)
_MIN_SCALE = tl.constexpr(MIN_SCALE)


@triton.jit
def _butterfly(v: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """(a, b) -> (a + b, a - b) for channels DISTANCE apart."""
    pairs = tl.reshape(v, (v.shape[0], v.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    # The wrapping sum of a pair's bits, less one's own, is the partner's. The compiler cancels the arithmetic: within
    # a thread nothing is left, and across threads one shuffle, with no trip through shared memory.
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (tl.sum(bits, axis=2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    return tl.reshape(tl.fma(pairs, tl.broadcast_to(sign, pairs.shape), partner), v.shape)


@triton.jit
def _load_chunk(
    row_ptrs: tl.tensor, multiplier_ptr: tl.tensor, offs_k: tl.tensor, K: tl.constexpr, ROTATE: tl.constexpr
) -> tl.tensor:
    """[BLOCK_M, BLOCK_K] of v in fp32, short of the rotation's normalising factor."""
    in_row = (offs_k < K)[None, :]
    v = tl.load(row_ptrs + offs_k[None, :], mask=in_row, other=0.0).to(tl.float32)
    if multiplier_ptr is not None:
        v *= tl.load(multiplier_ptr + offs_k[None, :], mask=in_row, other=0.0)
    if ROTATE:
        for stage in tl.static_range(_STAGES):
            v = _butterfly(v, 1 << stage)
    return v


@triton.jit
def _magnitude(v: tl.tensor) -> tl.tensor:
    """|v| as integers. They sort as the floats do, with NaN on top, where a float maximum would drop it."""
    return v.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _store_chunk(
    row_ptrs: tl.tensor,
    steps: tl.tensor,
    zero_point_ptr: tl.tensor,
    in_batch: tl.tensor,
    offs_k: tl.tensor,
    WIDTH: tl.constexpr,
    STATIC: tl.constexpr,
) -> None:
    # A row's own scale keeps it within +-127, so only a static one needs the clamp.
    codes = saturate_to_int8(steps, zero_point_ptr) if STATIC else round_to_int8(steps, 0)
    tl.store(row_ptrs + offs_k[None, :], codes, mask=in_batch[:, None] & (offs_k < WIDTH)[None, :])


@triton.jit(do_not_specialize=["M"])
def quantize_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    multiplier_ptr: tl.tensor,
    static_scale_ptr: tl.tensor,
    zero_point_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    M: tl.tensor,
    stride_xm: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K
    STATIC: tl.constexpr = static_scale_ptr is not None
    NORM: tl.constexpr = _NORM if ROTATE else 1.0  # a power of two, so it can go on the scale instead of every value
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_k = tl.arange(0, BLOCK_K)
    in_batch = offs_m < M
    x_ptrs = x_ptr + tl.minimum(offs_m, M - 1)[:, None] * stride_xm
    codes_ptrs = codes_ptr + offs_m[:, None] * WIDTH
    if expert_ptr is not None:
        expert = tl.load(expert_ptr + tl.minimum(offs_m, M - 1))
        multiplier_ptr += tl.minimum(tl.maximum(expert, 0), EXPERTS - 1)[:, None] * K

    peaks = tl.zeros((BLOCK_M, BLOCK_K), tl.int32)
    if RESIDENT:
        chunks: tl.tuple = ()
        for i in tl.static_range(CHUNKS):
            v = _load_chunk(x_ptrs, multiplier_ptr, i * BLOCK_K + offs_k, K, ROTATE)
            peaks = tl.maximum(peaks, _magnitude(v))
            chunks = chunks + (v,)  # noqa: RUF005 (Triton has no unpacking)
    else:
        for i in range(CHUNKS):
            peaks = tl.maximum(peaks, _magnitude(_load_chunk(x_ptrs, multiplier_ptr, i * BLOCK_K + offs_k, K, ROTATE)))
    peak = tl.max(peaks, axis=1).to(tl.float32, bitcast=True) * NORM

    scale = tl.load(static_scale_ptr) if STATIC else tl.maximum(peak * (1 / 127), _MIN_SCALE)
    scale += 0.0 * peak  # NaN for a row that is not finite
    tl.store(scales_ptr + offs_m, scale, mask=in_batch)
    inverse = (tl.div_rn(tl.full((BLOCK_M,), 1.0, tl.float32), scale) * NORM)[:, None]

    if RESIDENT:
        for i in tl.static_range(CHUNKS):
            _store_chunk(codes_ptrs, chunks[i] * inverse, zero_point_ptr, in_batch, i * BLOCK_K + offs_k, WIDTH, STATIC)
    else:
        for i in range(CHUNKS):
            v = _load_chunk(x_ptrs, multiplier_ptr, i * BLOCK_K + offs_k, K, ROTATE)
            _store_chunk(codes_ptrs, v * inverse, zero_point_ptr, in_batch, i * BLOCK_K + offs_k, WIDTH, STATIC)


def quantize(
    x: Tensor, quantizer: Quantizer, config: QuantizeConfig | None = None, runner: launch.Runner = launch.RUNNER
) -> tuple[Tensor, Tensor]:
    """`reference.quantize`, for an `x` that is not empty."""
    m, k = x.shape
    device = x.device
    if config is None:
        gpu = launch.gpu_of(device)
        key, by_rule = keys.quantize_key(gpu, m, k, x.dtype, quantizer), rules.quantize_config(gpu, m, quantizer.width)
        return launch.tuned(gpu, key, by_rule, lambda chosen: quantize(x, quantizer, chosen, runner))
    if x.stride(1) != 1:
        x = x.contiguous()
    codes = runner.empty((m, quantizer.width), torch.int8, device)
    scales = runner.empty((m,), torch.float32, device)
    experts = 1 if quantizer.multiplier is None else quantizer.multiplier.numel() // k
    runner.launch(
        quantize_kernel,
        (cdiv(m, config.block_m),),
        device,
        *(x, codes, scales, quantizer.multiplier, quantizer.scale, quantizer.zero_point, quantizer.expert),
        *(
            m,
            x.stride(0),
            experts,
            k,
            quantizer.width,
            quantizer.rotate,
            config.block_m,
            config.block_k,
            config.resident,
        ),
        num_warps=config.num_warps,
        enable_fp_fusion=False,  # a fused multiply-add rounds once where the reference rounds twice
    )
    return codes, scales
