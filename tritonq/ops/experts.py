"""One projection of a mixture of experts, floats in and floats out: quantize, then the grouped matmul."""

from typing import Any

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core import reference
from tritonq.core.errors import InputError
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight
from tritonq.ops.checks import is_transformed, needs_dispatcher


def experts(x: Tensor, index: Tensor, weight: QuantizedWeight, rotate: bool, out_dtype: torch.dtype) -> Tensor:
    """[S, N]: for each slot of `index` [S], its row of `x` [M, K] through its expert's codes [E, N, K].

    Each row serves S / M adjacent slots. The multiplier is [K], or [E, K] if S is M.
    """
    if not torch.compiler.is_compiling() and is_transformed():
        raise InputError(
            "int8 experts do not work under torch.func or forward-mode AD; use torch.autograd, or `exclude` them"
        )
    op = _experts if needs_dispatcher(x, weight.bias) else _run
    return op(x, weight.codes, weight.scale, weight.bias, weight.multiplier, index, rotate, out_dtype)


def _run(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    multiplier: Tensor | None,
    index: Tensor,
    rotate: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    if index.numel() == 0:
        return x.new_empty((0, weight.shape[1]), dtype=out_dtype)
    spec, quantized = LayerSpec(x.shape[1], out_dtype, rotate), QuantizedWeight(weight, weight_scale, bias, multiplier)
    return backends.select(x.device).experts(spec, quantized, NO_NORMS)(x, index)


_experts = torch.library.custom_op("tritonq::experts", _run, mutates_args=())


@_experts.register_fake
def _(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    *_, index, _, out_dtype = args
    return x.new_empty((index.shape[0], weight.shape[1]), dtype=out_dtype)


@torch.library.custom_op("tritonq::experts_backward", mutates_args=())
def _gradients(
    grad: Tensor, weight: Tensor, weight_scale: Tensor, multiplier: Tensor | None, index: Tensor, rotate: bool, k: int
) -> tuple[Tensor, Tensor]:
    """The gradients of each slot's input and of the bias. It is a separate op because its loop cannot be traced."""
    grad_slots, grad_bias = grad.new_zeros((len(grad), k)), grad.new_zeros(weight.shape[:2])
    for expert, slots in reference.slots_by_expert(index, len(weight)):
        expert_multiplier = None if multiplier is None else multiplier.expand(len(weight), k)[expert]
        matrix = QuantizedWeight(weight[expert], weight_scale[expert], None, expert_multiplier).matrix(rotate, k)
        grad_slots[slots], grad_bias[expert] = (grad[slots] @ matrix.to(grad)).to(grad), grad[slots].sum(dim=0)
    return grad_slots, grad_bias


@_gradients.register_fake
def _(grad: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return grad.new_empty((grad.shape[0], args[-1])), grad.new_empty(weight.shape[:2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, weight_scale, _, multiplier, index, ctx.rotate, _ = inputs
    ctx.rows, ctx.in_features = x.shape
    ctx.save_for_backward(weight, weight_scale, multiplier, index)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding counts as the identity, as in `ops.layer`."""
    grad_slots, grad_bias = _gradients(grad, *ctx.saved_tensors, ctx.rotate, ctx.in_features)
    grad_x = grad_slots.unflatten(0, (ctx.rows, -1)).sum(dim=1) if ctx.rows else grad_slots
    return grad_x, None, None, grad_bias if ctx.needs_input_grad[3] else None, None, None, None, None


_experts.register_autograd(_backward, setup_context=_save)
