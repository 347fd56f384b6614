"""A whole layer, quantize and matmul, on the cached launch path. Eager decoding is bound by this function's time."""

import torch
from torch import Tensor

from tritonq.config import Epilogue, Quantizer
from tritonq.kernels import launch, replay
from tritonq.kernels.matmul import matmul
from tritonq.kernels.quantize import quantize


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    rotate: bool,
    out_dtype: torch.dtype,
    input_scale: Tensor | None = None,
) -> Tensor:
    """`ops.linear`, for an `x` that is not empty."""
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    x_at, weight_at, scale_at = x.data_ptr(), weight.data_ptr(), weight_scale.data_ptr()
    bias_at, bias_kind = (0, None) if bias is None else (bias.data_ptr(), (bias.dtype, bias.get_device()))
    multiplier_at, multiplier_dtype = (0, None) if multiplier is None else (multiplier.data_ptr(), multiplier.dtype)
    static_at = 0 if input_scale is None else input_scale.data_ptr()
    key = (
        *(x.shape, x.dtype, x.get_device(), weight.shape, weight_scale.dtype, bias_kind, multiplier_dtype),
        *(rotate, out_dtype, x_at & 15, weight_at & 15, scale_at & 15, bias_at & 15, multiplier_at & 15),
        None if input_scale is None else (input_scale.dtype, static_at & 15),
    )
    if (again := replay.replays.get(key)) is not None:
        return again((x_at, weight_at, scale_at, bias_at, multiplier_at, static_at))

    def call(runner: launch.Runner) -> Tensor:
        quantizer = Quantizer(weight.shape[1], rotate, multiplier, input_scale)
        codes, x_scale = quantize(x.view(-1, x.shape[-1]), quantizer, runner=runner)
        out = matmul(codes, weight, Epilogue(out_dtype, x_scale, weight_scale, bias), runner=runner)
        return out.view(*x.shape[:-1], weight.shape[0])

    return replay.first_time(key, (x, weight, weight_scale, bias, multiplier, input_scale), call)
