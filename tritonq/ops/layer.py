"""What the ops of whole layers share: their arguments, and their registration."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import reference
from tritonq.config import Epilogue, Quantizer


class Weights(NamedTuple):
    """A layer's tensors. Pads among the codes are 0."""

    codes: Tensor  # [N, K]
    scale: Tensor
    bias: Tensor | None = None
    multiplier: Tensor | None = None
    input_scale: Tensor | None = None
    input_zero_point: Tensor | None = None
    sums: Tensor | None = None  # of each row of codes, if the input can have a zero point
    zero_point: Tensor | None = None

    def quantizer(self, width: int, rotate: bool) -> Quantizer:
        return Quantizer(width, rotate, self.multiplier, self.input_scale, self.input_zero_point)

    def dequantized(self, rotate: bool) -> Tensor:
        """fp32 [N, K], still smoothed. With zero points, the pads are not 0."""
        steps = self.codes.float() if self.zero_point is None else self.codes.float() - self.zero_point[:, None]
        return reference.rotate(steps * self.scale[:, None]) if rotate else steps * self.scale[:, None]

    def matrix(self, rotate: bool, in_features: int) -> Tensor:
        """The fp32 matrix [N, K] that a linear layer applies to its raw input."""
        matrix = self.dequantized(rotate)[:, :in_features]
        return matrix if self.multiplier is None else matrix * self.multiplier


class Steps(NamedTuple):
    """What a call does, in numbers that the host knows."""

    out_dtype: torch.dtype
    rotate: bool = False
    x_scale: float | None = None  # if the input is codes already
    x_zero_point: int = 0  # of those codes, or of the static ones that the layer makes
    activation: str | None = None
    activation_param: float = 0.0
    out_scale: float | None = None  # for int8 output
    out_zero_point: int = 0

    def epilogue(self, weights: Weights, x_scale: Tensor | None, x_sum: Any) -> Epilogue:
        """`x_sum` gives the sums of the input's codes, pads included. Only weights with zero points call it."""
        scale = self.x_scale if x_scale is None else x_scale
        assert scale is not None
        zero_point = None if weights.sums is None else self.x_zero_point
        sums = None if weights.zero_point is None else x_sum() - self.x_zero_point * weights.codes.shape[1]
        out = (self.out_scale, None if self.out_scale is None else self.out_zero_point)
        activation = (self.activation, self.activation_param)
        zero_points = (zero_point, weights.sums, weights.zero_point, sums)
        return Epilogue._make((self.out_dtype, scale, weights.scale, weights.bias, *zero_points, *out, *activation))


_SCHEMA = (
    "Tensor x, Tensor codes, Tensor scale, Tensor? bias, Tensor? multiplier, Tensor? input_scale, "
    "Tensor? input_zero_point, Tensor? sums, Tensor? zero_point, ScalarType out_dtype, bool rotate, float? x_scale, "
    "int x_zero_point, str? activation, float activation_param, float? out_scale, int out_zero_point"
)


def register(
    name: str,
    own_schema: str,
    run: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    input_gradient: Callable[..., Tensor],
    channel_dim: int,
) -> Any:
    """The op `tritonq::name(x, *weights, *steps, *own)`. `run` and `fake` take (x, weights, steps, *own).

    Rounding counts as the identity: `input_gradient(grad, x.shape, weights, steps, *own)` is the float layer's.
    """
    count = len(Weights._fields)

    def grouped(x: Any, *args: Any) -> tuple[Any, ...]:
        steps = count + len(Steps._fields)
        return x, Weights(*args[:count]), Steps(*args[count:steps]), *args[steps:]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.x_shape, ctx.settings = inputs[0].shape, inputs[1 + count :]
        ctx.save_for_backward(*Weights(*inputs[1 : 1 + count])._replace(bias=None))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = grouped(ctx.x_shape, *ctx.saved_tensors, *ctx.settings)
        assert arguments[2].activation is None, "layers fuse an activation only when no gradient is wanted"
        grad_x = input_gradient(grad, *arguments) if ctx.needs_input_grad[0] else None
        grad_bias = grad.movedim(channel_dim, 0)[..., None].flatten(1).sum(dim=1) if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bias, *[None] * (count - 3 + len(ctx.settings))

    schema = f"({_SCHEMA}{own_schema}) -> Tensor"
    op = torch.library.custom_op(f"tritonq::{name}", lambda *args: run(*grouped(*args)), mutates_args=(), schema=schema)
    op.register_fake(lambda *args: fake(*grouped(*args)))
    op.register_autograd(backward, setup_context=save)
    return op
