"""The int8 replacement for nn.Linear and GPT-2's Conv1D."""

from typing import Any

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.core.config import BLOCK, WIDE_BLOCK
from tritonq.core.errors import InputError
from tritonq.core.spec import NO_NORMS
from tritonq.nn import plans
from tritonq.nn.layer import Int8Layer
from tritonq.nn.matrix import Int8Matrix
from tritonq.nn.scaling import Scaling
from tritonq.nn.single import SingleLayer
from tritonq.nn.weight import FloatWeight
from tritonq.ops.checks import needs_dispatcher
from tritonq.ops.layer import int8_layer


def is_conv1d(layer: nn.Module) -> bool:
    """Whether `layer` is transformers' Conv1D: a linear layer that stores its weight as [in, out]."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def float_matrix(layer: nn.Module) -> Tensor:
    """The weight of an nn.Linear or Conv1D, as [out, in]."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if is_conv1d(layer) else weight


def linear_around(weight: Tensor, training: bool = False) -> nn.Linear:
    """A float layer without a bias that shares the memory of `weight`."""
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta").train(training)
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return layer


def _bind(layer: "Int8Linear", x: Tensor) -> plans.Made[backends.Call]:
    spec = layer.spec(layer._out_dtype(x, layer.codes))
    return backends.select(x.device).linear(spec, layer.quantized_weight(), NO_NORMS), (), ()


class Int8Linear(SingleLayer, Int8Matrix, nn.Linear):
    """A linear layer with int8 weights [out, in] that quantizes each token on the fly. Make one with `from_float`.

    It is an nn.Linear, for code such as PEFT that goes by the type.
    """

    stored_kind: str | None = "linear"

    def _build(self, layer: nn.Module, scaling: Scaling) -> None:
        nn.Module.__init__(self)
        if not (isinstance(layer, nn.Linear) or is_conv1d(layer)) or isinstance(layer, Int8Layer):
            raise InputError(f"Int8Linear is made from an nn.Linear or a Conv1D, not from {type(layer).__name__}")
        matrix = float_matrix(layer)
        self.out_features, self.in_features = matrix.shape
        self._label = f"{type(self).__name__}({self.in_features}, {self.out_features})"
        self.is_transposed = is_conv1d(layer)
        self._store(matrix, None if layer.bias is None else layer.get_parameter("bias"), scaling)
        self.train(layer.training)

    def to_float(self) -> None:
        kind: type[nn.Module] = nn.Linear
        if self.is_transposed:
            from transformers.pytorch_utils import Conv1D

            kind, self.nx, self.nf = Conv1D, self.in_features, self.out_features
        self._become(kind, {"weight": self.float_parameter()} | self._parameters)
        del self.is_transposed

    def forward(self, input: Tensor) -> Tensor:
        """Decoding is bound by this function's time, so its usual case goes straight to the back end's call."""
        parameters = self._parameters  # a bias that is not among them is computed anew for each call
        is_plain = isinstance(input, Tensor) and "bias" in parameters
        if is_plain and not (needs_dispatcher(input, parameters["bias"]) or input.is_nested):
            shape = input.shape
            if shape and shape[-1] == self.in_features and 0 not in shape and not torch._C._is_any_autocast_enabled():
                key = (input.dtype, input.device, backends.requested())
                return plans.plan_for(self, key, _bind, input)(input)
        return self._project(input, self._get_bias())

    def _check_features(self, x: Tensor) -> None:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise InputError(f"{self._label} takes {self.in_features} features, but got shape {list(x.shape)}")

    def _project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        out_dtype = self._out_dtype(x, self._buffers["codes"])
        if x.is_nested:
            return self._run_nested(x, bias)
        self._check_features(x)
        return int8_layer(x, self.spec(out_dtype), self.quantized_weight()._replace(bias=bias))

    def _run_nested(self, x: Any, bias: Tensor | None) -> Tensor:
        if x.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(self._project(x.values(), bias), x.offsets(), x.lengths())
        pieces = x.unbind()
        return torch.nested.as_nested_tensor(list(self._project(torch.cat(pieces), bias).split(list(map(len, pieces)))))

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None or (bias.shape == (self.out_features,) and bias.device == x.device):
            return self._project(x, bias)
        return self._project(x, None) + bias

    @property
    def weight(self) -> FloatWeight:  # type: ignore[override]
        """A read-only stand-in with the float weight's shape, dtype and device."""
        like = self._like.expand(self.weight_shape())
        return FloatWeight.of(self, like.T if self.is_transposed else like, self._dequantize, int(self.is_transposed))

    def weight_shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _blocks(self) -> tuple[int, ...]:
        return (BLOCK,) if self._width() % WIDE_BLOCK else (BLOCK, WIDE_BLOCK)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._options_repr()}"
