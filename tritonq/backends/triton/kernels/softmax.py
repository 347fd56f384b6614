"""out = q(softmax(scale * x)) over the rows of codes [M, K]. The input's zero point cancels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.rounding import saturate_to_int8
from tritonq.backends.triton.tiling import rules
from tritonq.core.config import QuantParams, cdiv, next_power_of_2


@triton.jit
def _steps(row_ptrs: tl.tensor, offs_k: tl.tensor, K: tl.tensor) -> tl.tensor:
    return tl.where(offs_k < K, tl.load(row_ptrs + offs_k, offs_k < K).to(tl.float32), float("-inf"))


@triton.jit(do_not_specialize=["M"])
def softmax_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    x_scale: tl.tensor,
    out_inverse: tl.tensor,
    out_zero: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    row_ptrs = x_ptr + tl.minimum(offs_m, M - 1) * K
    top, total = tl.full((BLOCK_M, 1), -128.0, tl.float32), tl.zeros((BLOCK_M, 1), tl.float32)
    for k in range(0, K, BLOCK_K):
        steps = _steps(row_ptrs, k + offs_k, K)
        higher = tl.maximum(top, tl.max(steps, axis=1, keep_dims=True))
        total *= tl.exp((top - higher) * x_scale)
        total += tl.sum(tl.exp((steps - higher) * x_scale), axis=1, keep_dims=True)
        top = higher
    for k in range(0, K, BLOCK_K):
        shares = tl.exp((_steps(row_ptrs, k + offs_k, K) - top) * x_scale) * (out_inverse / total)
        codes = saturate_to_int8(shares, tl.cast(out_zero, tl.int32))
        tl.store(out_ptr + offs_m * K + k + offs_k, codes, (offs_m < M) & (k + offs_k < K))


def softmax(x: Tensor, source: QuantParams, target: QuantParams, runner: launch.Runner = launch.RUNNER) -> Tensor:
    """`reference.softmax`, for a contiguous `x` that is not empty."""
    (m, k), tile = x.shape, rules.elements_in_a_tile(launch.gpu_of(x.device), x.numel())
    out, block_k = runner.empty((m, k), torch.int8, x.device), min(next_power_of_2(k), tile)
    runner.launch(
        softmax_kernel,
        (cdiv(m, tile // block_k),),
        x.device,
        *(x, out, m, k, source.scale, 1 / target.scale, float(target.zero_point), tile // block_k, block_k),
        enable_fp_fusion=True,
    )
    return out
