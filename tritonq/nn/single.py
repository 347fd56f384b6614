"""A layer that is one product with one input: a linear layer or a convolution."""

from typing import Any, Self

from torch import Tensor, nn

from tritonq.config import Grid
from tritonq.nn.deferred import Deferred
from tritonq.nn.layer import Int8Layer
from tritonq.nn.roles import role_of
from tritonq.nn.scaling import Scaling
from tritonq.ops.layer import Steps
from tritonq.tuning.problem import Extras, LayerProblem


class SingleLayer(Int8Layer):
    """The output has the input's dtype, or autocast's."""

    _is_fused = False

    def __init__(
        self,
        layer: nn.Module,
        *,
        multiplier: Tensor | None = None,
        rotate: bool = True,
        input_scale: Tensor | float | None = None,
    ) -> None:
        self._build(layer, Scaling(multiplier, input_scale, rotate=rotate))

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
    def _of(cls, layer: nn.Module, scaling: Scaling) -> Self:
        result = cls.__new__(cls)
        result._build(layer, scaling)
        return result

    def _build(self, layer: Any, scaling: Scaling) -> None:
        raise NotImplementedError

    def _run(self, x: Tensor, steps: Steps) -> Tensor:
        """It checks the shape of `x`."""
        raise NotImplementedError

    def _steps(self, x: Tensor) -> Steps:
        """For floats in and floats out."""
        zero_point = 0 if self._input_grid is None else self._input_grid.zero_point
        return Steps(self._out_dtype(x, self._buffers["codes"]), self._rotate, None, zero_point)

    def forward(self, input: Tensor) -> Tensor:
        if self._is_fused and (role := role_of(self)) is not None:
            return role(self, input)
        return input.read_by(self) if isinstance(input, Deferred) else self._plainly(input)

    def _plainly(self, x: Tensor) -> Tensor:
        return self._run(x, self._steps(x))

    def _codes_grid(self) -> Grid | None:
        """The grid on which another layer can hand this one its input as codes, if there is one."""
        return None if self._rotate or self._buffers["multiplier"] is not None else self._input_grid

    def _layer_problem(self, n: int, k: int) -> LayerProblem:
        steps = (self.bias is not None, self.multiplier is not None, self._rotate, self.input_scale is not None)
        extras = Extras(self.weight_sum is not None, self.weight_zero_point is not None)
        return LayerProblem(self._like.device, self._like.dtype, n, k, *steps, extras)
