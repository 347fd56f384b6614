"""Floats to int8 codes."""

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core.config import BLOCK, FLOAT_DTYPES, Quantizer, round_up
from tritonq.core.errors import InputError
from tritonq.ops.checks import INTEGER_DTYPES, as_rows, check_input, optional_vector


def quantize(
    x: Tensor,
    *,
    multiplier: Tensor | None = None,
    rotate: bool = False,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> tuple[Tensor, Tensor]:
    """Smooth, rotate and quantize each row of `x` [..., K] in one pass. Not differentiable.

    Args:
        multiplier: [K], applied first.
        rotate: multiply by Hadamard blocks of 64 channels. It pads K with zeros to a multiple of 64.
        scale: one positive static scale. Without it each row gets `max|row| / 127`.
        zero_point: one integer, added before the clamp. It needs `scale`.

    Returns:
        The int8 codes [..., K] and an fp32 scale per row [...]. A row that holds NaN or infinity has a NaN scale.
    """
    check_input(x, FLOAT_DTYPES)
    if zero_point is not None and scale is None:
        raise InputError("zero_point needs a static scale; scales per row are symmetric")
    with torch.no_grad():
        codes, scales = _quantize(
            as_rows(x),
            rotate,
            optional_vector("multiplier", multiplier, x.shape[-1:], FLOAT_DTYPES, x.device),
            optional_vector("scale", scale, (1,), FLOAT_DTYPES, x.device),
            optional_vector("zero_point", zero_point, (1,), INTEGER_DTYPES, x.device),
        )
    return codes.view(*x.shape[:-1], codes.shape[1]), scales.view(x.shape[:-1])


@torch.library.custom_op("tritonq::quantize", mutates_args=())
def _quantize(
    x: Tensor, rotate: bool, multiplier: Tensor | None, scale: Tensor | None, zero_point: Tensor | None
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        codes, scales = _allocate(x, rotate)
        return codes, scales.fill_(1)
    quantizer = Quantizer(_width(x, rotate), rotate, multiplier, scale, zero_point)
    codes, scales = backends.select(x.device).quantize(x, quantizer)
    return codes.contiguous(), scales


def _width(x: Tensor, rotate: bool) -> int:
    return round_up(x.shape[1], BLOCK) if rotate else x.shape[1]


def _allocate(x: Tensor, rotate: bool, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    rows = x.shape[0]
    return x.new_empty((rows, _width(x, rotate)), dtype=torch.int8), x.new_empty((rows,), dtype=torch.float32)


_quantize.register_fake(_allocate)
