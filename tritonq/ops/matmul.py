"""The int8 product and its epilogue."""

import torch
from torch import Tensor

from tritonq.core.config import max_depth
from tritonq.ops.checks import as_rows, check_input, check_weight
from tritonq.ops.product import checked, register


def matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | float,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    x_zero_point: Tensor | int | None = None,
    weight_zero_point: Tensor | int | None = None,
    activation: str | None = None,
    activation_param: float | None = None,
    out_dtype: torch.dtype = torch.float32,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
) -> Tensor:
    """`activation(dequantized x @ dequantized weight.T + bias)`, summed exactly in int32. Not differentiable.

    Args:
        x: int8 codes [..., K]. `x_scale` and `x_zero_point` hold one value, or one per row.
        weight: int8 codes [N, K]. `weight_scale` and `weight_zero_point` hold one value, or N. On a GPU, operands are
            copied on each call unless they are contiguous and K is a multiple of 16.
        bias: floats; or int32, which is added to the sum before it is scaled.
        activation: relu, relu6, leaky_relu, tanh, sigmoid, hardswish, elu, gelu, gelu_tanh or silu.
        activation_param: the slope of leaky_relu (0.01) or the alpha of elu (1.0).
        out_dtype: float32, float16, bfloat16, or int8 at `out_scale` and `out_zero_point` (one value each).
    """
    check_input(x, (torch.int8,))
    check_weight(weight, 2, x.device, max_depth(x_zero_point is not None, weight_zero_point is not None))
    numbers = (x_scale, weight_scale, bias, x_zero_point, weight_zero_point, out_scale, out_zero_point)
    out = checked(_op, as_rows(x), weight, numbers, activation, activation_param, out_dtype)
    return out.view(*x.shape[:-1], weight.shape[0])


_op = register("matmul")
