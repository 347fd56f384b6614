"""Activations with quantized input and output. Their arguments are those of torch.ao's."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tritonq.core.config import QuantParams
from tritonq.core.errors import InputError
from tritonq.nn.compat.requantizing import Requantizing, check_sizes, observed_weight, stored_weight
from tritonq.nn.qtensor import QTensor, as_qtensor
from tritonq.ops.activation import activation
from tritonq.ops.softmax import softmax


def _result(x: Any, source: QTensor, codes: Tensor, target: QuantParams, dtype: torch.dtype, inplace: bool) -> QTensor:
    out = QTensor._of(codes, target, dtype)
    if not inplace:
        return out
    if x is not source:  # a quantized tensor of torch's takes the scale and the zero point along with the codes
        if dtype != source.dtype:
            raise InputError(f"codes of {dtype} cannot be written in place over a tensor of {x.dtype}")
        x.copy_(torch.quantize_per_tensor(out.dequantize(), out.scale, out.zero_point, x.dtype))
        return out
    source._signed.copy_(codes)
    source._grid, source._dtype = target, dtype
    return source


class _Activation(Requantizing):
    _FLOAT: ClassVar[type[nn.Module]]
    _NAME: ClassVar[str]
    _OPTIONS: ClassVar[tuple[str, ...]] = ()  # what the constructor takes from the float module; the parameter first

    def __init__(self, scale: float, zero_point: int) -> None:
        super().__init__()
        self.scale, self.zero_point = scale, zero_point

    def forward(self, input: Tensor | QTensor) -> QTensor:
        x = as_qtensor(input, type(self).__name__)
        target, dtype = self._target(x)
        return _result(input, x, self._codes(x, target), target, dtype, getattr(self, "inplace", False))

    def _codes(self, x: QTensor, target: QuantParams) -> Tensor:
        param = float(getattr(self, self._OPTIONS[0])) if self._OPTIONS else 0.0
        return activation(x._signed, x._grid, target, self._NAME, param)

    @classmethod
    def _like(cls, module: nn.Module) -> Self:
        return cls(1.0, 0, **{name: getattr(module, name) for name in cls._OPTIONS})

    @classmethod
    def from_float(cls, module: nn.Module, scale: float | None = None, zero_point: int | None = None) -> Self:
        """From the float activation, with the output's `scale` and `zero_point` or with an observer that has them."""
        if not isinstance(module, cls._FLOAT):
            raise InputError(f"{cls.__name__} is made from an nn.{cls._FLOAT.__name__}, not {type(module).__name__}")
        result = cls._like(module)
        result._calibrate_as(module, scale, zero_point)
        return result

    @classmethod
    def from_reference(cls, module: nn.Module, scale: float, zero_point: int) -> Self:
        return cls.from_float(module, scale, zero_point)

    def extra_repr(self) -> str:
        return ", ".join([self._grid_repr(), *(f"{name}={getattr(self, name)}" for name in self._OPTIONS)])


class ReLU6(nn.Module):
    """It keeps its input's scale and zero point."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Tensor | QTensor) -> QTensor:
        x = as_qtensor(input, "ReLU6")
        return _result(input, x, activation(x._signed, x._grid, x._grid, "relu6"), x._grid, x.dtype, self.inplace)

    @classmethod
    def from_float(cls, module: nn.Module) -> Self:
        if not isinstance(module, nn.ReLU6):
            raise InputError(f"ReLU6 is made from an nn.ReLU6, not {type(module).__name__}")
        return cls(module.inplace)


class Hardswish(_Activation):
    _FLOAT, _NAME = nn.Hardswish, "hardswish"


class ELU(_Activation):
    _FLOAT, _NAME, _OPTIONS = nn.ELU, "elu", ("alpha",)

    def __init__(self, scale: float, zero_point: int, alpha: float = 1.0) -> None:
        super().__init__(scale, zero_point)
        self.alpha = alpha


class LeakyReLU(_Activation):
    _FLOAT, _NAME, _OPTIONS = nn.LeakyReLU, "leaky_relu", ("negative_slope", "inplace")

    def __init__(self, scale: float, zero_point: int, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(scale, zero_point)
        self.negative_slope, self.inplace = negative_slope, inplace


class Sigmoid(_Activation):
    _FLOAT, _NAME = nn.Sigmoid, "sigmoid"

    def __init__(self, output_scale: float, output_zero_point: int) -> None:
        super().__init__(output_scale, output_zero_point)


class Softmax(_Activation):
    _FLOAT, _OPTIONS = nn.Softmax, ("dim",)

    def __init__(self, dim: int | None = None, scale: float = 1.0, zero_point: int = 0) -> None:
        super().__init__(scale, zero_point)
        self.dim = dim

    def _codes(self, x: QTensor, target: QuantParams) -> Tensor:
        rank = len(x.shape)
        dim = (0 if rank in (0, 1, 3) else 1) if self.dim is None else self.dim  # nn.Softmax's implicit choice
        if not -rank <= dim < rank:
            raise InputError(f"Softmax has dim={dim}, but its input has shape {list(x.shape)}")
        return softmax(x._signed, x._grid, target, dim)

    @classmethod
    def _like(cls, module: Any) -> Self:
        return cls(module.dim)


class PReLU(_Activation):
    """The slopes, `weight`, lie on an 8-bit grid that is fitted to them. They start at 0.25."""

    _FLOAT, _OPTIONS = nn.PReLU, ("num_parameters",)
    weight: Tensor

    def __init__(self, output_scale: float, output_zero_point: int, num_parameters: int = 1) -> None:
        super().__init__(output_scale, output_zero_point)
        check_sizes(num_parameters=num_parameters)
        self.num_parameters = num_parameters
        self.register_buffer("weight", torch.full((num_parameters,), 0.25, dtype=torch.float32))

    def set_weight(self, weight: Tensor | QTensor) -> None:
        """From a QTensor, a quantized tensor of torch's, or floats."""
        if tuple(getattr(weight, "shape", ())) != (self.num_parameters,):
            found = list(getattr(weight, "shape", ()))
            raise InputError(f"PReLU has num_parameters={self.num_parameters}, but the weight has shape {found}")
        self.weight = stored_weight(weight, per_channel=False).values().to(self.weight.device)

    def _codes(self, x: QTensor, target: QuantParams) -> Tensor:
        if self.num_parameters != 1 and x.shape[1:2] != (self.num_parameters,):
            raise InputError(f"PReLU has {self.num_parameters} slopes for dimension 1, but got shape {list(x.shape)}")
        if x.device != self.weight.device:
            raise InputError(f"PReLU is on {self.weight.device}, but its input is on {x.device}")
        return activation(x._signed, x._grid, target, "leaky_relu", 0.0, self.weight.float())

    @classmethod
    def _like(cls, module: Any) -> Self:
        result = cls(1.0, 0, module.num_parameters)
        result.weight = observed_weight(module, per_channel=False).values()
        return result
