"""The int8 replacement for nn.Linear and GPT-2's Conv1D."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq import reference
from tritonq.config import Quantizer
from tritonq.errors import InputError
from tritonq.nn.layer import Int8Layer, positive, quantize_weight
from tritonq.nn.weight import FloatWeight
from tritonq.ops.linear import linear
from tritonq.tuning.problem import LayerProblem


def is_conv1d(layer: nn.Module) -> bool:
    """Whether `layer` is transformers' Conv1D: a linear layer that stores its weight as [in, out]."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def float_matrix(layer: nn.Module) -> Tensor:
    """The weight of an nn.Linear or Conv1D, as [out, in]."""
    weight = layer.get_parameter("weight").detach()
    return weight.T if is_conv1d(layer) else weight


class Int8Linear(Int8Layer, nn.Linear):
    """A linear layer with int8 weights [out, in] that quantizes its input on the fly. Make one with `from_float`.

    The output has the input's dtype, or autocast's. It is an nn.Linear, for code such as PEFT that goes by the type.
    """

    @torch.inference_mode(False)  # or the buffers could never be loaded into, nor saved for a backward pass
    def __init__(
        self,
        layer: nn.Module,
        *,
        multiplier: Tensor | None = None,
        rotate: bool = True,
        input_scale: Tensor | float | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if not (isinstance(layer, nn.Linear) or is_conv1d(layer)) or isinstance(layer, Int8Layer):
            raise InputError(f"Int8Linear is made from an nn.Linear or a Conv1D, not from {type(layer).__name__}")
        matrix = float_matrix(layer)
        self.out_features, self.in_features = matrix.shape
        self._label = f"Int8Linear({self.in_features}, {self.out_features})"
        self._transposed = is_conv1d(layer)
        self._check_weight(matrix, self.in_features)
        multiplier = positive(f"the multiplier of {self._label}", multiplier, (self.in_features,), matrix.device)
        input_scale = positive(f"the input scale of {self._label}", input_scale, (1,), matrix.device)
        codes, scales = quantize_weight(matrix[None], multiplier, rotate)
        bias = None if layer.bias is None else layer.get_parameter("bias")
        self._store(matrix, bias, (codes[0].detach(), scales[0].detach()), multiplier, input_scale, rotate)
        self.train(layer.training)

    @classmethod
    def from_float(
        cls,
        layer: nn.Module,
        *,
        multiplier: Tensor | None = None,
        rotate: bool = True,
        input_scale: Tensor | float | None = None,
    ) -> Self:
        """An int8 version of an nn.Linear or Conv1D. `layer` is left as it is, and shares its bias with the result.

        `input_scale` is a static scale for the input once it is smoothed and rotated. By default each token has one.
        """
        return cls(layer, multiplier=multiplier, rotate=rotate, input_scale=input_scale)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, self._parameters["bias"])

    def _run(self, x: Tensor, bias: Tensor | None) -> Tensor:
        buffers: Any = self._buffers  # attribute access goes through Module.__getattr__, a microsecond each
        codes, multiplier, input_scale = buffers["codes"], buffers["multiplier"], buffers["input_scale"]
        if x.is_nested:
            return self._run_nested(x, bias)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise InputError(f"{self._label} takes {self.in_features} features, but got shape {list(x.shape)}")
        out_dtype = self._out_dtype(x, codes)
        return linear(x, codes, buffers["weight_scale"], bias, multiplier, self._rotate, out_dtype, input_scale)

    def _run_nested(self, x: Any, bias: Tensor | None) -> Tensor:
        if x.layout == torch.jagged:
            return torch.nested.nested_tensor_from_jagged(self._run(x.values(), bias), x.offsets(), x.lengths())
        pieces = x.unbind()
        return torch.nested.as_nested_tensor(list(self._run(torch.cat(pieces), bias).split(list(map(len, pieces)))))

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None or (bias.shape == (self.out_features,) and bias.device == x.device):
            return self._run(x, bias)
        return self._run(x, None) + bias

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """A read-only stand-in with the float weight's shape, dtype and device."""
        like = self._like.expand(self._shape())
        return FloatWeight.of(self, like.T if self._transposed else like, self._dequantize, int(self._transposed))

    def _shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _problem(self) -> LayerProblem:
        steps = (self.bias is not None, self.multiplier is not None, self._rotate, self.input_scale is not None)
        return LayerProblem(self._like.device, self._like.dtype, self.out_features, self.in_features, *steps)

    def _rows(self, rows: slice) -> Tensor:
        quantizer = Quantizer(self.codes.shape[1], self._rotate, self.multiplier)
        return reference.dequantize_weight(self.codes[rows], self.weight_scale[rows], quantizer, self.in_features)

    def _dequantize(self) -> Tensor:
        matrix = self._rows(slice(None))
        return (matrix.T if self._transposed else matrix).to(self._like.dtype).contiguous()

    def _stands_for(self, weight: Tensor) -> bool:
        if weight.shape != self.weight.shape or weight.is_meta or self.codes.is_meta:
            return False
        matrix = weight.detach().T if self._transposed else weight.detach()
        for rows in (slice(start, start + 1024) for start in range(0, self.out_features, 1024)):
            ours = self._rows(rows)
            if ((ours - matrix[rows].to(ours)).norm(dim=1) > 0.1 * ours.norm(dim=1)).any():
                return False
        return True

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self._options_repr()}"
