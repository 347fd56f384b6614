"""The float convolution that an int8 one stands for, which gives it its gradient."""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from tritonq.core import reference
from tritonq.core.config import Window
from tritonq.core.weight import QuantizedWeight


def float_weight(weights: QuantizedWeight, rotate: bool, window: Window, channels: int) -> Tensor:
    """The fp32 filters [N, channels / groups, height, width] that the layer applies to its raw input."""
    groups = window.groups
    filters = weights.dequantized(rotate).view(groups, len(weights.codes) // groups, *window.kernel, -1)
    filters = (reference.flip(filters) if rotate else filters)[..., : channels // groups]
    if weights.multiplier is not None:
        filters = filters * weights.multiplier.view(groups, 1, 1, 1, -1)
    return filters.flatten(0, 1).permute(0, 3, 1, 2)


def input_gradient(grad: Tensor, x_shape: torch.Size, filters: Tensor, window: Window) -> Tensor:
    padded = (*x_shape[:2], *window.padded(x_shape[2:]))
    grad = conv2d_input(padded, filters, grad, window.stride, 0, window.dilation, window.groups)
    for i, size in enumerate(x_shape[2:]):
        inner = grad.narrow(2 + i, window.before[i], size)
        sources = reference.padding_sources(size, window.before[i], window.after[i], window.mode, grad.device)
        grad = inner if window.mode == "zeros" else torch.zeros_like(inner).index_add(2 + i, sources, grad)
    return grad
