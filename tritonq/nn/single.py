"""A layer that is one product with one input: a linear layer or a convolution."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq.core.config import QuantParams
from tritonq.core.spec import LayerSpec
from tritonq.introspect.copies import without_matrices
from tritonq.nn.layer import Int8Layer
from tritonq.nn.scaling import Scaling


class SingleLayer(Int8Layer):
    """The output has the input's dtype, or autocast's."""

    def __init__(
        self,
        layer: nn.Module,
        *,
        multiplier: Tensor | None = None,
        rotate: bool = True,
        input_scale: Tensor | float | None = None,
    ) -> None:
        # New signs would change the range that a given scale was measured for.
        self._build(layer, Scaling(multiplier, input_scale, rotate=rotate, flips=input_scale is None))

    @classmethod
    def from_float(
        cls,
        layer: nn.Module,
        *,
        multiplier: Tensor | None = None,
        rotate: bool = True,
        input_scale: Tensor | float | None = None,
    ) -> Self:
        """An int8 version of `layer`, which is left as it is, and shares its bias with the result.

        `input_scale` is a static scale for the input once it is smoothed and rotated. By default scales are dynamic.
        """
        return cls(layer, multiplier=multiplier, rotate=rotate, input_scale=input_scale)

    @classmethod
    def with_scaling(cls, layer: nn.Module, scaling: Scaling) -> Self:
        result = cls.__new__(cls)
        result._build(layer, scaling)
        return result

    @classmethod
    def empty(cls, module: nn.Module, **_: Any) -> Self:
        return cls.with_scaling(without_matrices(module), Scaling())

    def _build(self, layer: nn.Module, scaling: Scaling) -> None:
        raise NotImplementedError

    def spec(self, out_dtype: torch.dtype) -> LayerSpec:
        """The layer's spec for a float input and a float output."""
        self.follow_edits()
        zero_point = 0 if self._static_params is None else self._static_params.zero_point
        return LayerSpec(
            self._multiplier_shapes()[0][0], out_dtype, self.is_rotated, x_zero_point=zero_point, block=self.block
        )

    def input_params(self) -> QuantParams | None:
        """The scale and zero point with which another layer can hand this one its input as codes, if there are any."""
        self.follow_edits()
        return None if self.is_rotated or self._buffers["multiplier"] is not None else self._static_params
