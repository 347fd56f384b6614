"""A layer's quantization settings, and the quantization of its weight."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core import reference
from tritonq.core.config import BLOCK, Quantizer
from tritonq.core.errors import InputError

#: Weights are quantized this many at a time, which bounds the fp32 scratch memory. A GPU takes more, to fill it,
#: and so do the CPU kernels, which need none.
_CHUNK = 1 << 17


class Stored(NamedTuple):
    """A weight that comes quantized: int8 codes in the float weight's shape, and a scale for each output."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None = None

    def to(self, device: torch.device) -> "Stored":
        return Stored._make(None if tensor is None else tensor.to(device) for tensor in self)

    def values(self) -> Tensor:
        """The float values, for codes that form a vector."""
        return (self.codes.float() - (0 if self.zero_point is None else self.zero_point)) * self.scale.float()


class Scaling(NamedTuple):
    """How a layer quantizes its input and its weight."""

    multiplier: Tensor | None = None
    input_scale: Tensor | float | None = None
    input_zero_point: int | None = None
    rotate: bool = True
    stored: Stored | None = None  # it is smoothed and rotated already, as the other fields say
    block: int = BLOCK  # of the rotation
    flips: bool = True  # whether the multiplier is still to get the signs that go before a rotation
    input_mean: Tensor | None = None  # a convolution's rounding errors are made to cancel for it

    def signed(self, width: int, device: torch.device) -> Tensor | None:
        """The multiplier with those signs."""
        multiplier = None if self.multiplier is None else self.multiplier.to(device)
        if not (self.flips and self.rotate) or self.stored is not None:
            return multiplier
        signs = reference.signs(width, self.block, device).float()
        return signs if multiplier is None else multiplier * signs


def check_finite(label: str, weight: Tensor) -> None:
    """A finite sum settles it in one quick pass. Any other sum may only have overflowed."""
    if not (weight.is_meta or weight.sum().isfinite() or (weight.amin().isfinite() and weight.amax().isfinite())):
        raise InputError(f"the weight of {label} holds NaN or infinity")


def checked_scale(
    label: str, value: Tensor | float | None, shape: tuple[int, ...], device: torch.device, is_signed: bool = False
) -> Tensor | None:
    """An fp32 copy of a multiplier or a scale."""
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach().to(device, torch.float32, copy=True).contiguous()
    tensor = tensor.reshape(shape) if shape == (1,) and tensor.numel() == 1 else tensor
    sizes = tensor.abs() if is_signed else tensor
    if tensor.shape != shape or not (tensor.is_meta or ((sizes > 0) & sizes.isfinite()).all()):
        raise InputError(
            f"{label} must be {'x'.join(map(str, shape))} {'non-zero' if is_signed else 'positive'} finite values"
        )
    return tensor


def quantize_weight(
    weight: Tensor, multiplier: Tensor | None, rotate: bool, width: int, block: int = BLOCK, mean: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Codes and scales of `(weight / multiplier) @ H`, for matrices [G, N, K]: the input's quantizer, inverted.

    The CPU kernels give the reference's codes bit for bit, so a model converts to the same ones on every device.
    `mean` is the input's, [K] or [G, K].
    """
    count, n, k = weight.shape
    codes = torch.empty((count, n, width), dtype=torch.int8, device=weight.device)
    scales = torch.empty((count, n), dtype=torch.float32, device=weight.device)
    with backends.uninterpreted():
        quantize = backends.select(weight.device).quantize if weight.is_cpu else reference.quantize
    step = max(_CHUNK * (128 if weight.is_cuda else 1 if quantize is reference.quantize else 8) // width, 1)
    for group in range(0 if weight.is_meta else count):
        inverse = None if multiplier is None else multiplier.expand(count, k)[group].reciprocal()
        for start in range(0, n, step):
            rows = (group, slice(start, start + step))
            quantizer = Quantizer(width, rotate, inverse, block=block)
            codes[rows], scales[rows] = quantize(weight[rows], quantizer)
            if mean is not None:
                x = mean.to(weight.device).expand(count, k)[group, None]
                x = _unrounded(x, quantizer._replace(multiplier=None if inverse is None else inverse.reciprocal()))
                _cancel_errors(codes[rows], _unrounded(weight[rows], quantizer) / scales[rows][:, None], x[0])
    return codes, scales


def _unrounded(rows: Tensor, quantizer: Quantizer) -> Tensor:
    rows = reference.smooth(rows, quantizer)
    return reference.rotate(rows, quantizer.block) if quantizer.rotate else rows


def _cancel_errors(codes: Tensor, exact: Tensor, x: Tensor) -> None:
    """Round a few codes of each row the other way, so that the row's rounding errors cancel for the input `x`.

    The error for the mean input is the same for every token or pixel, so it adds up where other errors average out.
    The codes that change lie almost halfway between two steps, so other inputs lose next to nothing.
    """
    errors = exact - codes
    total, steps = errors @ x, errors.sign()
    gains = steps * x * total.sign()[:, None]  # by how much each change would lower the size of the total
    is_useful = (gains > 0) & ((codes + steps).abs() <= 127)
    costs = torch.where(is_useful, (1 - 2 * errors.abs()) / gains, torch.inf)
    costs, places = costs.topk(math.isqrt(codes.shape[1]), dim=1, largest=False)
    gains = gains.gather(1, places)
    is_taken = costs.isfinite() & (gains.cumsum(dim=1) - gains / 2 < total.abs()[:, None])
    codes.scatter_add_(1, places, (steps.gather(1, places) * is_taken).to(torch.int8))
