"""A batch of int8 products, each with its epilogue."""

import torch
from torch import Tensor

from tritonq.core.config import max_depth
from tritonq.core.errors import InputError
from tritonq.ops.checks import check_input, check_weight
from tritonq.ops.product import checked, register


def bmm(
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
    """`matmul` for each item of a batch: codes `x` [B, M, K] and `weight` [B, N, K] give [B, M, N].

    The scale and zero point of x hold 1, M or B * M values. Those of the weight, and the bias, hold 1, N or B * N.
    """
    check_input(x, (torch.int8,))
    check_weight(weight, 3, x.device, max_depth(x_zero_point is not None, weight_zero_point is not None))
    if x.dim() != 3 or x.shape[0] != weight.shape[0]:
        raise InputError(
            f"x has shape {list(x.shape)}; with weight {list(weight.shape)} it must be [{len(weight)}, M, K]"
        )
    numbers = (x_scale, weight_scale, bias, x_zero_point, weight_zero_point, out_scale, out_zero_point)
    return checked(_op, x, weight, numbers, activation, activation_param, out_dtype)


_op = register("bmm")
