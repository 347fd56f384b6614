"""Floats to int8 codes, for the quantize kernel and the epilogue."""

import triton
import triton.language as tl

_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def round_to_int8(steps: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    """The low byte of `round_half_even(steps) + zero_point`.

    Adding 1.5 * 2**23 leaves the rounded integer in the low bits of the mantissa. That is one full-rate add, where a
    conversion instruction runs at a fraction of the rate and has no counterpart in the interpreter.
    """
    return ((steps + _ROUNDER).to(tl.int32, bitcast=True) + zero_point).to(tl.int8)


@triton.jit
def round_product_to_int8(values: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The same for `values * factor` in one instruction. The product is not rounded first, so a near-tie may differ."""
    return tl.fma(values, factor, _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_zero_point(zero_point_ptr: tl.tensor) -> tl.tensor:
    return 0 if zero_point_ptr is None else tl.load(zero_point_ptr)


@triton.jit
def saturate_to_int8(steps: tl.tensor, zero_point: tl.tensor) -> tl.tensor:
    """`clamp(round_half_even(steps) + zero_point)`. NaN becomes the zero point."""
    steps = tl.where(steps == steps, steps, 0.0)
    steps = tl.minimum(tl.maximum(steps, -128.0 - zero_point), 127.0 - zero_point)
    return round_to_int8(steps, zero_point)
