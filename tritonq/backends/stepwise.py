"""Whole layers as "quantize, then multiply", for back ends that have those as separate steps.

`steps` has the functions of `reference`: it is that module, or stands in for it. It may also have `in_one_launch`,
which quantizes and multiplies at once, or returns None.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.backends.protocol import Backend, Call
from tritonq.core.config import BatchNorm, Epilogue, Prologue, Quantizer
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight


def linear(
    steps: Any, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    rows, (n, width) = x.reshape(-1, x.shape[-1]), weight.codes.shape
    epilogue = _epilogue(spec, weight, norms)._replace(residual=None if residual is None else residual.reshape(-1, n))
    if spec.x_scale is None:
        rows, up = rows.chunk(2, dim=1) if spec.gate else (rows, None)
        prologue = Prologue(up, norms.weight, norms.bias, spec.norm, spec.eps, spec.offset, spec.gate, spec.gate_param)
        quantizer = _quantizer(spec, weight, width)._replace(prologue=prologue if spec.norm or spec.gate else None)
        if weight.zero_point is None and hasattr(steps, "in_one_launch"):
            if (out := steps.in_one_launch(rows, quantizer, weight.codes, epilogue)) is not None:
                return out.view(*x.shape[:-1], n)
        codes, scale = steps.quantize(rows, quantizer)
        epilogue = epilogue._replace(x_scale=scale)
    else:
        codes = padded_codes(rows, width, spec)
    if weight.zero_point is not None:
        epilogue = epilogue._replace(x_sum=steps.sums(codes, spec.x_zero_point))
    return steps.matmul(codes, weight.codes, epilogue).view(*x.shape[:-1], n)


def conv(
    steps: Any, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    window = spec.window
    assert window is not None
    width = weight.codes.shape[1] // window.taps
    if window.taps == 1 and not window.is_padded:  # quantize only the pixels that are read
        x, window = x[:, :, :: window.stride[0], :: window.stride[1]], window._replace(stride=(1, 1))
    if is_laid_out(x, width, window.groups) and not window.is_padded:
        codes, scale = x.permute(0, 2, 3, 1)[:, None], None
    else:
        codes, scale = steps.pixels(x, _quantizer(spec, weight, width), window, spec.x_zero_point)
    epilogue = _epilogue(spec, weight, norms, scale)
    if weight.zero_point is not None:
        epilogue = epilogue._replace(x_sum=steps.sums(codes, spec.x_zero_point, window))
    if residual is not None:
        residual = residual.permute(0, 2, 3, 1) if spec.channels_last else residual
        epilogue = epilogue._replace(residual=residual.contiguous())
    out = steps.conv(codes, weight.codes, window, epilogue, spec.channels_last)
    return out.permute(0, 3, 1, 2) if spec.channels_last else out


def experts(
    steps: Any, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, x: Tensor, index: Tensor
) -> Tensor:
    expert = index if weight.multiplier is not None and weight.multiplier.dim() == 2 else None
    codes, scale = steps.quantize(x, _quantizer(spec, weight, weight.codes.shape[2])._replace(expert=expert))
    return steps.experts(codes, weight.codes, index, Epilogue(spec.out_dtype, scale, weight.scale, weight.bias))


def backend(name: str, detail: str, steps: Any, bind: Callable[..., Call] | None = None) -> Backend:
    """`bind(layer, spec, weight, norms)` may offer a faster way to call one of the three layers above."""
    bind = bind or (lambda layer, *arguments: functools.partial(layer, steps, *arguments))
    layers: dict[str, Any] = {layer.__name__: functools.partial(bind, layer) for layer in (linear, conv, experts)}
    single = {step: getattr(steps, step) for step in ("quantize", "matmul", "bmm", "activation", "softmax", "sums")}
    return Backend(name, detail, **layers, **single)


def padded_codes(x: Tensor, width: int, spec: LayerSpec) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]), value=spec.x_zero_point)


def is_laid_out(x: Tensor, width: int, groups: int) -> bool:
    """Whether images are codes that a convolution can read as they are."""
    is_full_width = x.dtype == torch.int8 and x.shape[1] == width and groups == 1
    return is_full_width and x.is_contiguous(memory_format=torch.channels_last)


def _quantizer(spec: LayerSpec, weight: QuantizedWeight, width: int) -> Quantizer:
    scaling = (weight.multiplier, weight.input_scale, weight.input_zero_point)
    return Quantizer(width, spec.rotate, *scaling, block=spec.block)


def _epilogue(spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, x_scale: Tensor | None = None) -> Epilogue:
    """The layer's epilogue. The caller adds `x_sum` and the residual."""
    batch_norm = None
    if norms.batch_mean is not None and norms.batch_variance is not None:
        batch_norm = BatchNorm(
            norms.batch_mean, norms.batch_variance, norms.batch_weight, norms.batch_bias, spec.batch_eps
        )
    return Epilogue(
        out_dtype=spec.out_dtype,
        x_scale=(spec.x_scale or 1.0) if x_scale is None else x_scale,
        weight_scale=weight.scale,
        bias=weight.bias,
        x_zero_point=None if weight.sums is None else spec.x_zero_point,
        weight_sum=weight.sums,
        weight_zero_point=weight.zero_point,
        out_scale=spec.out_scale,
        out_zero_point=None if spec.out_scale is None else spec.out_zero_point,
        activation=spec.activation,
        activation_param=spec.activation_param,
        batch_norm=batch_norm,
        gain=norms.gain,
    )
