"""Constants and records that every back end shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Channels in one Hadamard block. Layers pad their input width to a multiple of it.
BLOCK = 64

#: The block of the linear layers whose inputs have huge channels. As a power of four, it too has an exact square root.
WIDE_BLOCK = 256

#: The floor under a dynamic scale. It keeps the reciprocal finite when a row is all zero.
MIN_SCALE = 2.0**-100

#: The formats that a model can be converted for and saved in.
FORMATS = ("tritonq", "compressed-tensors", "compressed-tensors-rotated")

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "tanh", "sigmoid", "hardswish", "elu", "gelu", "gelu_tanh", "silu")

#: What picks one row of a tensor, or several.
Index = int | slice | Tensor


class Prologue(NamedTuple):
    """What a quantize launch does to its rows first: a norm, or `gate(x) * up`."""

    up: Tensor | None = None  # of x's shape
    weight: Tensor | None = None  # the norm's, [K]; or [groups, K], as `NormWeights` says
    bias: Tensor | None = None
    norm: str | None = None  # "rms" or "layer"
    eps: float = 0.0
    offset: float = 0.0  # added to the weight, as Gemma adds 1
    gate: str | None = None  # an activation
    gate_param: float = 0.0


class Quantizer(NamedTuple):
    """How rows of floats become rows of codes."""

    width: int  # of a row of codes: the input's width, or more for zero padding
    rotate: bool = False
    multiplier: Tensor | None = None  # fp32 [K]
    scale: Tensor | None = None  # fp32 [1]; None gives each row its own
    zero_point: Tensor | None = None  # int32 [1]; only with a static scale
    expert: Tensor | None = None  # int64 [M]: the multiplier is [E, K], and this says which one each row takes
    prologue: Prologue | None = None
    block: int = BLOCK  # of the rotation; it divides the width

    @property
    def stages(self) -> int:
        """The rounds of butterflies in the rotation."""
        return self.block.bit_length() - 1 if self.rotate else 0


class BatchNorm(NamedTuple):
    """An eval-mode BatchNorm, with a value for each output."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float


class Epilogue(NamedTuple):
    """How an int32 accumulator [M, N] becomes the output. All tensors are contiguous.

    A value that is the same for the whole input or output may be a plain number, which takes no memory on the device.
    """

    out_dtype: torch.dtype
    x_scale: Tensor | float  # fp32 [M]
    weight_scale: Tensor  # fp32 [N]
    bias: Tensor | None = None  # any float dtype [N]; or int32 [N], which is added to the accumulator
    x_zero_point: Tensor | int | None = None  # int32 [M]
    weight_sum: Tensor | None = None  # int32 [N]: sum of each weight row; goes with x_zero_point
    weight_zero_point: Tensor | None = None  # int32 [N]
    x_sum: Tensor | None = None  # int32 [M]: sum of (x - x_zero_point) over each row; goes with weight_zero_point
    out_scale: Tensor | float | None = None  # fp32 [1]; for int8 output
    out_zero_point: Tensor | int | None = None  # int32 [1]; for int8 output
    activation: str | None = None
    activation_param: float = 0.0  # LeakyReLU's slope, ELU's alpha
    batch_norm: BatchNorm | None = None  # after the bias
    residual: Tensor | None = None  # added before the activation; laid out as the output is
    gain: Tensor | None = None  # [groups, N], only in a matmul: it multiplies what the residual is added to

    def select(self, rows: Index, columns: Index) -> "Epilogue":
        """The epilogue of a part of the output: `rows` indexes the tensors of x, and `columns` those of the weight."""
        fields = dict.fromkeys(("x_scale", "x_zero_point", "x_sum", "residual"), rows)
        fields |= dict.fromkeys(("weight_scale", "bias", "weight_sum", "weight_zero_point"), columns)
        parts: dict[str, Any]
        parts = {name: value[at] for name, at in fields.items() if isinstance(value := getattr(self, name), Tensor)}
        if self.batch_norm is not None:
            parts["batch_norm"] = BatchNorm._make(v[columns] if isinstance(v, Tensor) else v for v in self.batch_norm)
        return self._replace(**parts)


class QuantParams(NamedTuple):
    """The values `scale * (code - zero_point)` that int8 codes stand for."""

    scale: float
    zero_point: int = 0


class Window(NamedTuple):
    """The geometry of a convolution. Pairs are (height, width)."""

    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)  # padding above and on the left
    after: tuple[int, int] = (0, 0)
    groups: int = 1
    mode: str = "zeros"  # of the padding: or "reflect", "replicate" or "circular"

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def is_padded(self) -> bool:
        return any((*self.before, *self.after))

    def padded(self, size: Sequence[int]) -> tuple[int, int]:
        return size[0] + self.before[0] + self.after[0], size[1] + self.before[1] + self.after[1]

    def output(self, padded: Sequence[int]) -> tuple[int, int]:
        height, width = (
            (padded[i] - self.dilation[i] * (self.kernel[i] - 1) - 1) // self.stride[i] + 1 for i in (0, 1)
        )
        return height, width


def group_width(channels: int) -> int:
    """The width that a convolution pads a group's channels to. Half a block or less is not padded to a whole one."""
    return round_up(channels, BLOCK if channels > BLOCK // 2 else 16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cdiv(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def max_depth(x_zero_point: bool = False, weight_zero_point: bool = False) -> int:
    """The largest K at which no codes can overflow an int32 accumulator."""
    return (2**31 - 1) // ((255 if x_zero_point else 128) * (255 if weight_zero_point else 128))
