"""The Hadamard rotation in registers, and the scale that follows from a rotated tile's maximum."""

import triton
import triton.language as tl

from tritonq.core.config import MIN_SCALE

_MIN_SCALE = tl.constexpr(MIN_SCALE)


@triton.jit
def _butterfly(v: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """(a, b) -> (a + b, a - b) for channels DISTANCE apart."""
    pairs = tl.reshape(v, (v.shape[0], v.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    # The wrapping sum of a pair's bits, less one's own, is the partner's. The compiler cancels the arithmetic: within
    # a thread nothing is left, and across threads one shuffle, with no trip through shared memory.
    bits = pairs.to(tl.int32, bitcast=True)
    partner = (tl.sum(bits, axis=2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    sign = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    return tl.reshape(tl.fma(pairs, tl.broadcast_to(sign, pairs.shape), partner), v.shape)


@triton.jit
def rotate(v: tl.tensor, ROTATE: tl.constexpr) -> tl.tensor:
    """The rows of `v`, rotated but for the normalising factor. That is a power of two, so it can go on the scale.

    ROTATE is the number of stages, or 0.
    """
    for stage in tl.static_range(ROTATE):
        v = _butterfly(v, 1 << stage)
    return v


@triton.jit
def magnitude(v: tl.tensor) -> tl.tensor:
    """|v| as integers. They sort as the floats do, with NaN on top, where a float maximum would drop it."""
    return v.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_of(peak: tl.tensor, static_scale_ptr: tl.tensor, ROTATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From the largest `magnitude` of what `rotate` gave: the scale, and the factor from those values to steps."""
    NORM: tl.constexpr = 1.0 / (1 << ROTATE // 2)
    peak = peak.to(tl.float32, bitcast=True) * NORM
    scale = tl.maximum(peak * (1 / 127), _MIN_SCALE) if static_scale_ptr is None else tl.load(static_scale_ptr)
    scale += 0.0 * peak  # NaN if a value is not finite
    return scale, tl.div_rn(tl.full(peak.shape, 1.0, tl.float32), scale) * NORM
