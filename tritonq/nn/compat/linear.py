"""Linear layers with quantized input and output, and a fused activation. Their arguments are those of torch.ao's."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tritonq.core.config import round_up
from tritonq.core.errors import InputError
from tritonq.core.spec import LayerSpec
from tritonq.nn.compat.requantizing import Requantizing, check_sizes, checked_bias, observed_weight, stored_weight
from tritonq.nn.linear import Int8Linear
from tritonq.nn.qtensor import QTensor, as_qtensor, code_dtype
from tritonq.nn.scaling import Scaling, Stored
from tritonq.ops.layer import int8_layer


class CodesLinear(Requantizing, Int8Linear):
    """It has zero weights until `set_weight_bias`, and a `scale` of 1 until that is set."""

    _FLOAT: ClassVar[type[nn.Module]] = nn.Identity
    ACTIVATION: ClassVar[str | None] = None
    takes_codes, stored_kind = True, None

    def __init__(self, in_features: int, out_features: int, bias: bool = True, dtype: torch.dtype = torch.int8) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        if code_dtype(dtype) != torch.int8:
            raise InputError(f"dtype is {dtype}; the weights of {type(self).__name__} are int8")
        layer = nn.Linear(in_features, out_features, bias=False, device="meta")
        layer.bias = nn.Parameter(torch.zeros(out_features), requires_grad=False) if bias else None  # type: ignore[assignment]
        zeros = Stored(torch.zeros(out_features, in_features, dtype=torch.int8), torch.ones(out_features))
        self._build(layer, Scaling(rotate=False, stored=zeros))

    def set_weight_bias(self, weight: Tensor | QTensor, bias: Tensor | None) -> None:
        """`weight` [out, in] is a QTensor, a quantized tensor of torch's, or floats."""
        self._set(stored_weight(weight), bias)

    def _set(self, stored: Stored, bias: Tensor | None) -> None:
        scaling = self._scaling_of(stored.to(self.codes.device))
        self._store(self._like, checked_bias(self._label, bias, self.out_features, self.codes.device), scaling)

    def _width(self) -> int:
        return round_up(self.in_features, 16)

    def forward(self, input: Tensor | QTensor) -> Any:
        x = as_qtensor(input, self._label)
        self._check_features(x._signed)
        self._check_device(x._signed, self.codes)
        target, dtype = self._target(x)
        slope = float(self.negative_slope) if isinstance(self, LinearLeakyReLU) else 0.0
        spec = LayerSpec(self.in_features, torch.int8, False, *x._grid, self.ACTIVATION, slope, *target)
        return QTensor._of(int8_layer(x._signed, spec, self.quantized_weight()), target, dtype)

    @classmethod
    def _like_pair(cls, linear: nn.Linear, activation: nn.Module | None) -> Self:
        return cls(linear.in_features, linear.out_features)

    @classmethod
    def from_float(cls, module: nn.Module, scale: float | None = None, zero_point: int | None = None) -> Self:  # type: ignore[override]
        """From a Sequential of an nn.Linear and the activation, as torch.ao's fused modules are, or from a QAT module.

        Pass the output's `scale` and `zero_point`, unless the module or its activation has an observer.
        """
        steps = [child for name, child in module.named_children() if name != "activation_post_process"]
        is_pair = isinstance(module, nn.Sequential) and not isinstance(module, nn.Linear) and len(steps) == 2
        linear, activation = steps if is_pair else (module, None)
        lone_ok = cls.ACTIVATION is None or type(module).__name__ == cls.__name__
        if not isinstance(linear, nn.Linear) or not (lone_ok if activation is None else type(activation) is cls._FLOAT):
            wanted = f"Sequential(Linear, {cls._FLOAT.__name__})"
            raise InputError(
                f"{cls.__name__} is made from a {wanted} or its QAT module, not {' '.join(str(module).split())}"
            )
        result = cls._like_pair(linear, activation).to(linear.weight.device)
        result._set(observed_weight(linear, getattr(module, "qconfig", None)), linear.bias)
        watched = module if activation is None or hasattr(module, "activation_post_process") else activation
        result._calibrate_as(watched, scale, zero_point)
        return result

    @classmethod
    def from_reference(cls, module: nn.Module, scale: float, zero_point: int) -> Self:
        return cls.from_float(module, scale, zero_point)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._grid_repr()}"


class LinearReLU(CodesLinear):
    _FLOAT, ACTIVATION = nn.ReLU, "relu"


class LinearTanh(CodesLinear):
    _FLOAT, ACTIVATION = nn.Tanh, "tanh"


class LinearLeakyReLU(CodesLinear):
    _FLOAT, ACTIVATION = nn.LeakyReLU, "leaky_relu"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        negative_slope: float,
        bias: bool = True,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype)
        self.negative_slope = negative_slope

    @classmethod
    def _like_pair(cls, linear: Any, activation: Any) -> Self:
        return cls(linear.in_features, linear.out_features, (activation or linear).negative_slope)
