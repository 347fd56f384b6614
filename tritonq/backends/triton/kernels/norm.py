"""out = residual + scale * norm(x), for rows [M, K]: what a block does after a projection if no epilogue can."""

import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.dependent import wait_for_inputs
from tritonq.core.config import next_power_of_2
from tritonq.core.spec import Norm


@triton.jit
def normalized(
    x: tl.tensor,
    channels: tl.tensor,
    valid: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    NORM: tl.constexpr,
    squares: tl.tensor = None,
) -> tl.tensor:
    """The rows of `x`, which is 0 where it is not `valid`. A norm wider than `x` is given its sum of `squares`."""
    IS_CENTRED: tl.constexpr = NORM.kind == "layer"
    if IS_CENTRED:
        x = tl.where(valid, x - tl.sum(x, axis=1, keep_dims=True) / NORM.width, 0.0)
    x *= tl.rsqrt((tl.sum(x * x, axis=1, keep_dims=True) if squares is None else squares) / NORM.width + NORM.eps)
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + channels, valid, 0.0).to(tl.float32) + NORM.offset
    if bias_ptr is not None:
        x += tl.load(bias_ptr + channels, valid, 0.0).to(tl.float32)
    return x


@triton.jit
def norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    NORM: tl.constexpr,
    scale: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    channels = tl.arange(0, BLOCK_K)[None, :]
    offsets, valid = tl.program_id(0).to(tl.int64) * K + channels, channels < K
    y = tl.load(x_ptr + offsets, valid, 0.0).to(tl.float32)
    if NORM is not None:
        y = normalized(y, channels, valid, weight_ptr, bias_ptr, NORM)
    y *= scale
    if residual_ptr is not None:
        y += tl.load(residual_ptr + offsets, valid).to(tl.float32)
    tl.store(out_ptr + offsets, y.to(out_ptr.dtype.element_ty), valid)


def arguments(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, Norm | None]:
    """The values of a kernel's `weight_ptr`, `bias_ptr` and `NORM`."""
    return (None, None, None) if norm is None else (norm.weight, norm.bias, norm._replace(weight=None, bias=None))


def add_norm(
    x: Tensor,
    norm: Norm | None,
    scale: float,
    residual: Tensor | None,
    runner: launch.Runner = launch.RUNNER,
    dependent: bool = False,
) -> Tensor:
    """`core.decoder.add_norm`, for contiguous tensors that are not empty."""
    k, out = x.shape[-1], runner.empty(tuple(x.shape), x.dtype, x.device)
    block_k = next_power_of_2(k)
    runner.launch(
        norm_kernel,
        (x.numel() // k,),
        x.device,
        *(x, residual, out, *arguments(norm), float(scale), k, block_k, dependent),
        num_warps=min(max(block_k // 256, 1), 16),
        launch_pdl=dependent,
        enable_fp_fusion=True,
    )
    return out
