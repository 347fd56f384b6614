"""Constants and records that every back end shares."""

from typing import NamedTuple

import torch
from torch import Tensor

#: Channels in one Hadamard block. Layers pad their input width to a multiple of it.
BLOCK = 64

#: The floor under a dynamic scale. It keeps the reciprocal finite when a row is all zero.
MIN_SCALE = 2.0**-100

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "tanh", "sigmoid", "hardswish", "elu", "gelu", "gelu_tanh", "silu")


class Quantizer(NamedTuple):
    """How rows of floats become rows of codes."""

    width: int  # of a row of codes: the input's width, or more for zero padding
    rotate: bool = False
    multiplier: Tensor | None = None  # fp32 [K]
    scale: Tensor | None = None  # fp32 [1]; None gives each row its own
    zero_point: Tensor | None = None  # int32 [1]; only with a static scale
    expert: Tensor | None = None  # int64 [M]: the multiplier is [E, K], and this says which one each row takes


class Epilogue(NamedTuple):
    """How an int32 accumulator [M, N] becomes the output. All tensors are contiguous."""

    out_dtype: torch.dtype
    x_scale: Tensor  # fp32 [M]
    weight_scale: Tensor  # fp32 [N]
    bias: Tensor | None = None  # any float dtype [N]
    x_zero_point: Tensor | None = None  # int32 [M]
    weight_sum: Tensor | None = None  # int32 [N]: sum of each weight row; goes with x_zero_point
    weight_zero_point: Tensor | None = None  # int32 [N]
    x_sum: Tensor | None = None  # int32 [M]: sum of (x - x_zero_point) over each row; goes with weight_zero_point
    out_scale: Tensor | None = None  # fp32 [1]; for int8 output
    out_zero_point: Tensor | None = None  # int32 [1]; for int8 output
    activation: str | None = None
    activation_param: float = 0.0  # LeakyReLU's slope, ELU's alpha


def cdiv(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def max_depth(x_zero_point: bool = False, weight_zero_point: bool = False) -> int:
    """The largest K at which no codes can overflow an int32 accumulator."""
    return (2**31 - 1) // ((255 if x_zero_point else 128) * (255 if weight_zero_point else 128))
