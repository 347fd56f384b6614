"""Every op in plain PyTorch: the definition of correct, and the back end of last resort on any device."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.core.config import BLOCK, MIN_SCALE, Epilogue, Prologue, Quantizer, QuantParams, Window

#: fp32 holds a sum of this many int8 products exactly: 1024 * 128 * 128 = 2**24.
EXACT_DEPTH = 1024

#: A convolution gathers this many codes at a time.
_GATHERED = 1 << 21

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


def rotate(x: Tensor, block: int = BLOCK) -> Tensor:
    """Multiply each block of channels by the normalised Sylvester-Hadamard matrix, which is its own inverse."""
    y = x
    for stage in range(block.bit_length() - 1):
        low, high = y.reshape(-1, 2, 1 << stage).unbind(1)
        y = torch.stack([low + high, low - high], dim=1)
    return y.reshape(x.shape) * block**-0.5


def signs(width: int, block: int, device: torch.device) -> Tensor:
    """A fixed sign for each channel, by which a layer multiplies its input before it rotates it.

    If the channels have a mean, as after a ReLU, the rotation would pile that into one channel of each block. These
    signs are a bent function of the channel's place in its block, so their Hadamard transform is flat.
    """
    at = torch.arange(width, device=device) % block
    pairs = at & (at >> 1)
    return 1 - 2 * ((pairs ^ (pairs >> 2) ^ (pairs >> 4) ^ (pairs >> 6)) & 1)


def flip(x: Tensor) -> Tensor:
    """Apply the signs as a convolution's kernels do. Other layers have theirs in their multiplier."""
    return x * signs(x.shape[-1], BLOCK, x.device)


def absmax(x: Tensor, dim: int) -> Tensor:
    """`x.abs().amax(dim)` without the copy of `x`. NaN propagates."""
    return torch.maximum(x.amax(dim=dim), -x.amin(dim=dim))


def prepare(x: Tensor, prologue: Prologue) -> Tensor:
    """Apply the prologue, which is a norm or a gate, in fp32."""
    x = x.float()
    if prologue.up is not None:
        return activate(x, prologue.gate, prologue.gate_param) * prologue.up
    if prologue.norm == "layer":
        x = x - x.mean(dim=-1, keepdim=True)
    if prologue.norm is not None:
        x = x * x.square().mean(dim=-1, keepdim=True).add_(prologue.eps).rsqrt_()
    if prologue.weight is not None:
        x *= prologue.weight.float() + prologue.offset
    return x if prologue.bias is None else x.add_(prologue.bias)


def smooth(x: Tensor, quantizer: Quantizer) -> Tensor:
    """`x * multiplier` in fp32, padded with zeros to the quantizer's width."""
    x = x.float() if quantizer.prologue is None else prepare(x, quantizer.prologue)
    if (multiplier := quantizer.multiplier) is not None:
        x = x * (multiplier if quantizer.expert is None else multiplier[quantizer.expert.clamp(0, len(multiplier) - 1)])
    return x if quantizer.width == x.shape[1] else F.pad(x, (0, quantizer.width - x.shape[1]))


def to_codes(values: Tensor, scale: Tensor | float, zero_point: Tensor | int | None) -> Tensor:
    """`clamp(round_half_even(values * (1 / scale)) + zero_point)`. NaN becomes the zero point."""
    steps = (values * (scale.reciprocal() if isinstance(scale, Tensor) else 1 / scale)).nan_to_num_(0.0).round_()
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
    return encode(rotate(x, quantizer.block) if quantizer.rotate else x, quantizer)


def accumulate(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` exactly, in int32. Most devices have no integer matmul, so it goes by exact fp32 pieces."""
    acc = torch.zeros(x.shape[0], weight.shape[0], dtype=torch.int32, device=x.device)
    piece = torch.empty_like(acc, dtype=torch.float32)
    for x_part, weight_part in zip(x.split(EXACT_DEPTH, dim=1), weight.split(EXACT_DEPTH, dim=1), strict=True):
        acc += torch.mm(x_part.float(), weight_part.float().T, out=piece).int()  # autocast leaves `out=` alone
    return acc


def activate(y: Tensor, activation: str | None, param: float) -> Tensor:
    return y if activation is None else _ACTIVATIONS[activation](y, param)


def finish(acc: Tensor, epilogue: Epilogue) -> Tensor:
    """Apply the epilogue to `acc` (int32, or whole numbers in fp32), which it may overwrite."""

    def column(value: Any) -> Any:
        return value[:, None] if isinstance(value, Tensor) else value

    bias = epilogue.bias
    if epilogue.x_zero_point is not None and epilogue.weight_sum is not None:
        acc = acc.int() - column(epilogue.x_zero_point) * epilogue.weight_sum
    if epilogue.weight_zero_point is not None and epilogue.x_sum is not None:
        acc = acc.int() - column(epilogue.x_sum) * epilogue.weight_zero_point
    y = acc.float()
    if bias is not None and not bias.is_floating_point():
        y += bias
    y.mul_(column(epilogue.x_scale)).mul_(epilogue.weight_scale)
    if bias is not None and bias.is_floating_point():
        y += bias
    if (norm := epilogue.batch_norm) is not None:
        y = (y - norm.mean) * (norm.variance.float() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        y += 0 if norm.bias is None else norm.bias
    if epilogue.residual is not None:
        y += epilogue.residual
    y = activate(y, epilogue.activation, epilogue.activation_param)
    if epilogue.out_scale is not None:
        return to_codes(y, epilogue.out_scale, epilogue.out_zero_point)
    return y.to(epilogue.out_dtype)


def matmul(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The output [M, N] for codes `x` [M, K] and `weight` [N, K]."""
    return finish(accumulate(x, weight), epilogue)


def bmm(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The output [B, M, N] for codes `x` [B, M, K] and `weight` [B, N, K]. The epilogue's tensors are [B, M or N]."""
    return torch.stack([matmul(x[item], weight[item], epilogue.select(item, item)) for item in range(len(x))])


def experts(x: Tensor, weight: Tensor, index: Tensor, epilogue: Epilogue) -> Tensor:
    """The output [S, N] in which slot s is row `s // (S / M)` of `x` [M, K] through the expert `weight[index[s]]`.

    The epilogue has x_scale [M], and weight_scale and bias [E, N]. A slot whose index names no expert gives zeros.
    """
    out = torch.zeros(len(index), weight.shape[1], dtype=epilogue.out_dtype, device=x.device)
    for expert, slots in slots_by_expert(index, len(weight)):
        rows = slots // (len(index) // len(x))
        out[slots] = matmul(x[rows], weight[expert], epilogue.select(rows, expert))
    return out


def slots_by_expert(index: Tensor, count: int) -> list[tuple[int, Tensor]]:
    """Each of the `count` experts that `index` [S] names, with the positions that name it. It waits for the device."""
    ordered, order = index.sort(stable=True)
    named, sizes = ordered.unique_consecutive(return_counts=True)
    return [pair for pair in zip(named.tolist(), order.split(sizes.tolist()), strict=True) if 0 <= pair[0] < count]


def padding_sources(size: int, before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """The index that each position of a padded axis copies. In "zeros" mode, those of the padding are out of range."""
    at = torch.arange(-before, size + after, device=device)
    if mode == "reflect":
        return size - 1 - (size - 1 - at.abs()).abs()
    return at.clamp(0, size - 1) if mode == "replicate" else at % size if mode == "circular" else at


def padded(x: Tensor, window: Window, fill: int) -> Tensor:
    """Images [B, C, H, W] with the window's padding. `fill` stands for zero."""
    if window.mode == "zeros":
        return F.pad(x, (window.before[1], window.after[1], window.before[0], window.after[0]), value=fill)
    for i in (0, 1):
        sources = padding_sources(x.shape[2 + i], window.before[i], window.after[i], window.mode, x.device)
        x = x.index_select(2 + i, sources)
    return x


def pixels(x: Tensor, quantizer: Quantizer, window: Window, fill: int = 0) -> tuple[Tensor, Tensor | None]:
    """Images [B, C, H, W] as padded codes [B, groups, H', W', width], and their scales [B, groups].

    A 1x1 window is a plain matmul, so there each pixel has a scale: [B, groups, H', W']. Images that are int8 already
    are only laid out, with `fill` as their zero, and have no scales.
    """
    batch, groups, (height, width) = len(x), window.groups, window.padded(x.shape[2:])
    is_codes = x.dtype == torch.int8
    if not is_codes:
        x = x.float() if quantizer.multiplier is None else x * quantizer.multiplier[:, None, None]
    fill = fill if is_codes else 0
    x = padded(x, window, fill).unflatten(1, (groups, -1)).permute(0, 1, 3, 4, 2)
    x = F.pad(x, (0, quantizer.width - x.shape[4]), value=fill).contiguous()
    if is_codes:
        return x, None
    shape = (batch, groups, height, width) if window.taps == 1 else (batch, groups)
    codes, scales = encode((rotate(flip(x)) if quantizer.rotate else x).view(math.prod(shape), -1), quantizer)
    return codes.view(x.shape), scales.view(shape)


def window_sums(x: Tensor, window: Window) -> Tensor:
    """[B, groups, out height, out width]: the sum of the codes of `pixels` under each window."""
    sums = x.sum(dim=4, dtype=torch.int32)
    for i in (0, 1):
        span = window.dilation[i] * (window.kernel[i] - 1) + 1
        sums = sums.unfold(2 + i, span, window.stride[i])[..., :: window.dilation[i]].sum(dim=4, dtype=torch.int32)
    return sums.contiguous()


def sums(x: Tensor, zero_point: Tensor | int | None = None, window: Window | None = None) -> Tensor:
    """The int32 sum of `x - zero_point` over each row of codes, or under each window of the codes of `pixels`."""
    if window is None:
        total, count = x.sum(dim=-1, dtype=torch.int32), x.shape[-1]
    else:
        total, count = window_sums(x, window), window.taps * x.shape[-1]
    return total if zero_point is None else total - count * zero_point


def conv(x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue, channels_last: bool) -> Tensor:
    """The output, [B, H, W, N] or [B, N, H, W], for the codes of `pixels` and `weight` [N, taps * width].

    The epilogue has their scales as x_scale, and `window_sums` as x_sum. Windows are gathered a few at a time.
    """
    batch, groups, height, width, channels = x.shape
    (rows, columns), n = window.output((height, width)), len(weight) // groups
    places = torch.arange(batch * groups * height * width, device=x.device).view(x.shape[:4])
    corners = places[:, :, :: window.stride[0], :: window.stride[1]][:, :, :rows, :columns]
    taps = places[0, 0, :: window.dilation[0], :: window.dilation[1]][: window.kernel[0], : window.kernel[1]].flatten()
    x_scale, x_sum, residual = epilogue.x_scale, epilogue.x_sum, epilogue.residual
    residual = residual if residual is None or channels_last else residual.permute(0, 2, 3, 1)
    out = torch.empty(batch * rows * columns, groups, n, dtype=epilogue.out_dtype, device=x.device)
    step = max(_GATHERED // weight.shape[1], 1)
    for group in range(groups):
        outputs, at = slice(group * n, (group + 1) * n), corners[:, group].flatten()
        scales = x_scale
        if isinstance(x_scale, Tensor):
            scales = x_scale.flatten()[at // (places.numel() // x_scale.numel())]
        group_epilogue = epilogue._replace(
            x_scale=scales,
            x_sum=None if x_sum is None else x_sum[:, group].flatten(),
            residual=None if residual is None else residual.reshape(out.shape)[:, group],
        )
        for part in (slice(start, start + step) for start in range(0, len(at), step)):
            patches = x.reshape(-1, channels).index_select(0, (at[part, None] + taps).flatten())
            patches = patches.view(-1, weight.shape[1])
            out[part, group] = matmul(patches, weight[outputs], group_epilogue.select(part, outputs))
    out = out.view(batch, rows, columns, -1)
    return out if channels_last else out.permute(0, 3, 1, 2).contiguous()


def activation(
    x: Tensor, source: QuantParams, target: QuantParams, name: str | None, param: float, slopes: Tensor | None = None
) -> Tensor:
    """From codes or floats to codes. PReLU is "leaky_relu" with `slopes`, one for each index of dimension 1."""
    y = (x.float() - source.zero_point) * source.scale
    if slopes is None:
        return to_codes(activate(y, name, param), *target)
    return to_codes(torch.where(y < 0, y * slopes.view(-1, *[1] * (x.dim() - 2)), y), *target)


def softmax(x: Tensor, source: QuantParams, target: QuantParams) -> Tensor:
    """The softmax of each row of codes [M, K]."""
    return to_codes((x.float() * source.scale).softmax(dim=1), *target)
