"""Every op in plain PyTorch: the definition of correct, and the back end of last resort on any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.config import BLOCK, MIN_SCALE, Epilogue, Quantizer

#: fp32 holds a sum of this many int8 products exactly: 1024 * 128 * 128 = 2**24.
EXACT_DEPTH = 1024

Matmul = Callable[[Tensor, Tensor, Epilogue], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda y, _: F.relu(y),
    "relu6": lambda y, _: F.relu6(y),
    "leaky_relu": F.leaky_relu,
    "tanh": lambda y, _: torch.tanh(y),
    "sigmoid": lambda y, _: torch.sigmoid(y),
    "hardswish": lambda y, _: F.hardswish(y),
    "elu": F.elu,
    "gelu": lambda y, _: F.gelu(y),
    "gelu_tanh": lambda y, _: F.gelu(y, approximate="tanh"),
    "silu": lambda y, _: F.silu(y),
}


def rotate(x: Tensor) -> Tensor:
    """Multiply each block of channels by the normalised Sylvester-Hadamard matrix, which is its own inverse."""
    y = x
    for stage in range(BLOCK.bit_length() - 1):
        low, high = y.reshape(-1, 2, 1 << stage).unbind(1)
        y = torch.stack([low + high, low - high], dim=1)
    return y.reshape(x.shape) * BLOCK**-0.5


def absmax(x: Tensor, dim: int) -> Tensor:
    """`x.abs().amax(dim)` without the copy of `x`. NaN propagates."""
    return torch.maximum(x.amax(dim=dim), -x.amin(dim=dim))


def smooth(x: Tensor, quantizer: Quantizer) -> Tensor:
    """`x * multiplier` in fp32, padded with zeros to the quantizer's width."""
    x = x.float()
    if (multiplier := quantizer.multiplier) is not None:
        x = x * (multiplier if quantizer.expert is None else multiplier[quantizer.expert.clamp(0, len(multiplier) - 1)])
    return x if quantizer.width == x.shape[1] else F.pad(x, (0, quantizer.width - x.shape[1]))


def to_codes(values: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """`clamp(round_half_even(values * (1 / scale)) + zero_point)`. NaN becomes the zero point."""
    steps = (values * scale.reciprocal()).nan_to_num_(0.0).round_()
    if zero_point is not None:
        steps += zero_point
    return steps.clamp_(-128, 127).to(torch.int8)


def encode(x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """Codes [M, width] and scales [M] of rows that are already smoothed and rotated. It overwrites a rotated `x`."""
    peak = absmax(x, dim=1)
    scale = (peak * (1 / 127)).clamp_(min=MIN_SCALE) if quantizer.scale is None else quantizer.scale
    # Codes cannot hold NaN or infinity, so a row that has one carries it in its scale: 0 * peak is 0 or NaN.
    scale = scale + 0 * peak
    if quantizer.scale is not None:
        return to_codes(x, scale[:, None], quantizer.zero_point), scale
    # A row's own scale keeps it within +-127, so it needs no clamp.
    return torch.mul(x, scale.reciprocal()[:, None], out=x if quantizer.rotate else None).round_().to(torch.int8), scale


def quantize(x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """Codes [M, width] and scales [M] of `x` [M, K]."""
    x = smooth(x, quantizer)
    return encode(rotate(x) if quantizer.rotate else x, quantizer)


def accumulate(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` exactly, in int32. Most devices have no integer matmul, so it goes by exact fp32 pieces."""
    acc = torch.zeros(x.shape[0], weight.shape[0], dtype=torch.int32, device=x.device)
    piece = torch.empty_like(acc, dtype=torch.float32)
    for x_part, weight_part in zip(x.split(EXACT_DEPTH, dim=1), weight.split(EXACT_DEPTH, dim=1), strict=True):
        acc += torch.mm(x_part.float(), weight_part.float().T, out=piece).int()  # autocast leaves `out=` alone
    return acc


def finish(acc: Tensor, epilogue: Epilogue) -> Tensor:
    """Apply the epilogue to `acc` (int32, or whole numbers in fp32), which it may overwrite."""
    if epilogue.x_zero_point is not None and epilogue.weight_sum is not None:
        acc = acc.int() - epilogue.x_zero_point[:, None] * epilogue.weight_sum
    if epilogue.weight_zero_point is not None and epilogue.x_sum is not None:
        acc = acc.int() - epilogue.x_sum[:, None] * epilogue.weight_zero_point
    y = acc.float().mul_(epilogue.x_scale[:, None]).mul_(epilogue.weight_scale)
    if epilogue.bias is not None:
        y += epilogue.bias
    if epilogue.activation is not None:
        y = _ACTIVATIONS[epilogue.activation](y, epilogue.activation_param)
    if epilogue.out_scale is not None:
        return to_codes(y, epilogue.out_scale, epilogue.out_zero_point)
    return y.to(epilogue.out_dtype)


def matmul(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The output [M, N] for codes `x` [M, K] and `weight` [N, K]."""
    return finish(accumulate(x, weight), epilogue)


def experts(x: Tensor, weight: Tensor, index: Tensor, epilogue: Epilogue, matmul: Matmul = matmul) -> Tensor:
    """The output [S, N] in which slot s is row `s // (S / M)` of `x` [M, K] through the expert `weight[index[s]]`.

    The epilogue has x_scale [M], and weight_scale and bias [E, N]. A slot whose index names no expert gives zeros.
    """
    out = torch.zeros(len(index), weight.shape[1], dtype=epilogue.out_dtype, device=x.device)
    for expert, slots in slots_by_expert(index, len(weight)):
        rows, bias = slots // (len(index) // len(x)), None if epilogue.bias is None else epilogue.bias[expert]
        own = epilogue._replace(x_scale=epilogue.x_scale[rows], weight_scale=epilogue.weight_scale[expert], bias=bias)
        out[slots] = matmul(x[rows], weight[expert], own)
    return out


def slots_by_expert(index: Tensor, count: int) -> list[tuple[int, Tensor]]:
    """Each of the `count` experts that `index` [S] names, with the positions that name it. It waits for the device."""
    ordered, order = index.sort(stable=True)
    named, sizes = ordered.unique_consecutive(return_counts=True)
    return [pair for pair in zip(named.tolist(), order.split(sizes.tolist()), strict=True) if 0 <= pair[0] < count]


def dequantize_weight(weight: Tensor, weight_scale: Tensor, quantizer: Quantizer, in_features: int) -> Tensor:
    """The fp32 matrix [N, K] that a layer applies to its raw input, with rotation and smoothing undone."""
    matrix = weight.float() * weight_scale[:, None]
    matrix = (rotate(matrix) if quantizer.rotate else matrix)[:, :in_features]
    return matrix if quantizer.multiplier is None else matrix * quantizer.multiplier
