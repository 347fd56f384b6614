"""A whole int8 convolution. The layer has checked the arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from tritonq import backends
from tritonq.core import reference
from tritonq.core.config import Window
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops import layer
from tritonq.ops.checks import is_transformed, needs_dispatcher


def conv(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    """`x` [B, C, H, W], floats or codes, to [B, N, H', W']."""
    if not needs_dispatcher(x, weight.bias):
        return _run(x, spec, weight)
    if torch.compiler.is_compiling() or not is_transformed():
        return _op(x, spec, weight)

    def in_float(x: Tensor, bias: Tensor | None) -> Tensor:
        window = spec.window
        assert window is not None
        filters = float_weight(weight, spec.rotate, window, x.shape[1])
        return F.conv2d(reference.padded(x, window, 0), filters, bias, window.stride, 0, window.dilation, window.groups)

    return layer.straight_through(_op, in_float, x, spec, weight)


def _run(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    if x.numel() == 0:
        return layer.empty_output(x, spec, len(weight.codes))
    return backends.select(x.device).conv(spec, weight, NO_NORMS)(x)


def float_weight(weights: QuantizedWeight, rotate: bool, window: Window, channels: int) -> Tensor:
    """The fp32 filters [N, channels / groups, height, width] that the layer applies to its raw input."""
    groups = window.groups
    filters = weights.dequantized(rotate).view(groups, len(weights.codes) // groups, *window.kernel, -1)
    filters = (reference.flip(filters) if rotate else filters)[..., : channels // groups]
    if weights.multiplier is not None:
        filters = filters * weights.multiplier.view(groups, 1, 1, 1, -1)
    return filters.flatten(0, 1).permute(0, 3, 1, 2)


def _input_gradient(grad: Tensor, x_shape: torch.Size, spec: LayerSpec, weights: QuantizedWeight) -> Tensor:
    window = spec.window
    assert window is not None
    filters = float_weight(weights, spec.rotate, window, x_shape[1]).to(grad.dtype)
    padded = (*x_shape[:2], *window.padded(x_shape[2:]))
    grad = conv2d_input(padded, filters, grad, window.stride, 0, window.dilation, window.groups)
    for i, size in enumerate(x_shape[2:]):
        inner = grad.narrow(2 + i, window.before[i], size)
        sources = reference.padding_sources(size, window.before[i], window.after[i], window.mode, grad.device)
        grad = inner if window.mode == "zeros" else torch.zeros_like(inner).index_add(2 + i, sources, grad)
    return grad


_op = layer.register("conv", f"{layer.OPTIONS}, {layer.WINDOW}", _run, _input_gradient, 1)
