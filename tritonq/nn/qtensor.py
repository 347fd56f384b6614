"""Codes with one scale and one zero point, as the modules that stay in int8 pass them."""

import math
import operator

import torch
from torch import Tensor

from tritonq.core.config import FLOAT_DTYPES, QuantParams
from tritonq.core.errors import InputError
from tritonq.ops.activation import activation
from tritonq.ops.checks import check_tensor

_DTYPES = {torch.int8: torch.int8, torch.uint8: torch.uint8}
_DTYPES |= {getattr(torch, "qint8", torch.int8): torch.int8, getattr(torch, "quint8", torch.uint8): torch.uint8}


def code_dtype(dtype: torch.dtype) -> torch.dtype:
    """int8 or uint8, for those and for torch's qint8 and quint8."""
    if dtype not in _DTYPES:
        raise InputError(f"dtype is {dtype}; codes are torch.int8 or torch.uint8")
    return _DTYPES[dtype]


def checked_scale(scale: float | Tensor, name: str = "scale") -> float:
    try:
        value = float(scale)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 1e-38 < value < 1e38:  # it and its reciprocal are finite in fp32
        raise InputError(f"{name} is {scale!r}; it must be one positive, finite number")
    return value


def checked_zero_point(zero_point: int | Tensor, dtype: torch.dtype | None, name: str = "zero_point") -> int:
    """Without a `dtype`, the zero point may be in the range of either int8 or uint8."""
    least, most = (0 if dtype == torch.uint8 else -128), (127 if dtype == torch.int8 else 255)
    try:
        value = operator.index(zero_point) if isinstance(zero_point, int) else float(zero_point)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not (least <= value <= most and value == int(value)):
        raise InputError(f"{name} is {zero_point!r}; it must be one whole number from {least} to {most}")
    return int(value)


def signed_grid(scale: float, zero_point: int, dtype: torch.dtype) -> QuantParams:
    """The grid on which int8 codes mean what codes of `dtype` do on this one."""
    return QuantParams(checked_scale(scale), checked_zero_point(zero_point, dtype) - 128 * (dtype == torch.uint8))


class QTensor:
    """`scale * (codes - zero_point)`, for int8 or uint8 `codes` of any shape.

    Tensor cores take signed codes, so uint8 ones are held 128 lower. Only making one and reading `.codes` shift them.
    """

    def __init__(self, codes: Tensor, scale: float, zero_point: int = 0) -> None:
        check_tensor("codes", codes, (torch.int8, torch.uint8))
        self._grid, self._dtype = signed_grid(scale, zero_point, codes.dtype), codes.dtype
        self._signed = codes if codes.dtype == torch.int8 else (codes ^ 128).view(torch.int8)

    @staticmethod
    def _of(signed: Tensor, grid: QuantParams, dtype: torch.dtype) -> "QTensor":
        result = QTensor(signed, grid.scale, grid.zero_point)
        result._dtype = dtype
        return result

    @staticmethod
    def quantize(x: Tensor, scale: float, zero_point: int = 0, dtype: torch.dtype = torch.int8) -> "QTensor":
        """`clamp(round_half_even(x / scale) + zero_point)`. NaN becomes the zero point."""
        check_tensor("x", x, FLOAT_DTYPES)
        grid = signed_grid(scale, zero_point, code_dtype(dtype))
        return QTensor._of(activation(x, QuantParams(1.0), grid, None), grid, code_dtype(dtype))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return ((self._signed.float() - self._grid.zero_point) * self._grid.scale).to(dtype)

    def to(self, device: torch.device | str) -> "QTensor":
        return QTensor._of(self._signed.to(torch.device(device)), self._grid, self._dtype)

    @property
    def codes(self) -> Tensor:
        return self._signed if self._dtype == torch.int8 else self._signed.view(torch.uint8) ^ 128

    @property
    def scale(self) -> float:
        return self._grid.scale

    @property
    def zero_point(self) -> int:
        return self._grid.zero_point + 128 * (self._dtype == torch.uint8)

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def shape(self) -> torch.Size:
        return self._signed.shape

    @property
    def device(self) -> torch.device:
        return self._signed.device

    def __repr__(self) -> str:
        return f"QTensor({self.codes}, scale={self.scale:g}, zero_point={self.zero_point})"


def is_quantized(x: object) -> bool:
    return isinstance(x, QTensor) or getattr(x, "is_quantized", False)


def as_qtensor(x: Tensor | QTensor, taker: str) -> QTensor:
    """`x` itself, or the codes of one of torch's per-tensor quantized tensors."""
    if isinstance(x, QTensor):
        return x
    if not is_quantized(x):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"{taker} takes a QTensor, not {found}; make one with QTensor.quantize")
    if x.qscheme() != torch.per_tensor_affine:
        raise InputError(f"{taker} takes one scale for the whole input, not {x.qscheme()}")
    return QTensor(x.int_repr().to(code_dtype(x.dtype)), x.q_scale(), x.q_zero_point())
