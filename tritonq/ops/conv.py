"""A whole int8 convolution: quantize the pixels, then the implicit GEMM."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from tritonq import reference
from tritonq.config import Window
from tritonq.ops import backend
from tritonq.ops.checks import needs_dispatcher
from tritonq.ops.layer import Steps, Weights, register


def conv(x: Tensor, weights: Weights, steps: Steps, window: Window, channels_last: bool) -> Tensor:
    """`x` [B, C, H, W], floats or codes, to [B, N, H', W'] in that layout. The layer has checked the arguments."""
    if needs_dispatcher(x, weights.bias):
        sizes = [size for pair in window[:5] for size in pair]
        return _op(x, *weights, *steps, sizes, window.groups, window.mode, channels_last)
    return _run(x, weights, steps, window, channels_last)


def _window(sizes: Sequence[int], groups: int, mode: str) -> Window:
    return Window._make((*zip(sizes[::2], sizes[1::2], strict=True), groups, mode))


def _run(x: Tensor, weights: Weights, steps: Steps, window: Window, channels_last: bool) -> Tensor:
    if x.numel() == 0:
        return _fake(x, weights, steps, window, channels_last)
    width = weights.codes.shape[1] // window.taps
    unpadded = not any((*window.before, *window.after))
    if window.taps == 1 and unpadded and window.stride != (1, 1):  # quantize only the pixels that are read
        x, window = x[:, :, :: window.stride[0], :: window.stride[1]], window._replace(stride=(1, 1))
    laid_out = x.dtype == torch.int8 and unpadded and x.shape[1] == width and window.groups == 1
    laid_out = laid_out and x.is_contiguous(memory_format=torch.channels_last)
    source = x.permute(0, 2, 3, 1)[:, None] if laid_out else x

    def call(ops: backend.Backend) -> Tensor:
        quantizer = weights.quantizer(width, steps.rotate)
        codes, scale = (source, None) if laid_out else ops.pixels(source, quantizer, window, steps.x_zero_point)
        epilogue = steps.epilogue(weights, scale, lambda: reference.window_sums(codes, window))
        out = ops.conv(codes, weights.codes, window, epilogue, channels_last)
        return out.permute(0, 3, 1, 2) if channels_last else out

    return backend.select(x.device).run((steps, window, channels_last), (source, *weights), call)


def _fake(x: Tensor, weights: Weights, steps: Steps, window: Window, channels_last: bool) -> Tensor:
    size, n = window.output(window.padded(x.shape[2:])), weights.codes.shape[0]
    out = x.new_empty((x.shape[0], *size, n) if channels_last else (x.shape[0], n, *size), dtype=steps.out_dtype)
    return out.permute(0, 3, 1, 2) if channels_last else out


def float_weight(weights: Weights, rotate: bool, window: Window, channels: int) -> Tensor:
    """The fp32 filters [N, channels / groups, height, width] that the layer applies to its raw input."""
    groups = window.groups
    filters = weights.dequantized(rotate).view(groups, len(weights.codes) // groups, *window.kernel, -1)
    filters = (reference.flip(filters) if rotate else filters)[..., : channels // groups]
    if weights.multiplier is not None:
        filters = filters * weights.multiplier.view(groups, 1, 1, 1, -1)
    return filters.flatten(0, 1).permute(0, 3, 1, 2)


def _input_gradient(grad: Tensor, x_shape: torch.Size, weights: Weights, steps: Steps, window: Window) -> Tensor:
    filters = float_weight(weights, steps.rotate, window, x_shape[1]).to(grad.dtype)
    padded = (*x_shape[:2], *window.padded(x_shape[2:]))
    grad = conv2d_input(padded, filters, grad, window.stride, 0, window.dilation, window.groups)
    for i, size in enumerate(x_shape[2:]):
        inner = grad.narrow(2 + i, window.before[i], size)
        sources = reference.padding_sources(size, window.before[i], window.after[i], window.mode, grad.device)
        grad = inner if window.mode == "zeros" else torch.zeros_like(inner).index_add(2 + i, sources, grad)
    return grad


_op = register(
    "conv",
    ", int[] window, int groups, str mode, bool channels_last",
    lambda x, weights, steps, *own: _run(x, weights, steps, _window(*own[:3]), own[3]),
    lambda x, weights, steps, *own: _fake(x, weights, steps, _window(*own[:3]), own[3]),
    lambda grad, x_shape, weights, steps, *own: _input_gradient(grad, x_shape, weights, steps, _window(*own[:3])),
    1,
)
