"""The op of a whole linear layer or convolution, or of a group with one input, and of what is fused around it.

The layers have checked the arguments. For gradients, rounding counts as the identity.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq import backends
from tritonq.core import reference
from tritonq.core.config import Window
from tritonq.core.spec import NO_NORMS, LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight, concatenated
from tritonq.ops import conv
from tritonq.ops.checks import is_transformed, needs_dispatcher

Weights = Sequence[QuantizedWeight]

_TYPES = {
    int: "int",
    bool: "bool",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    torch.dtype: "ScalarType",
}
_OPTIONS = {name: _TYPES[kind] for name, kind in LayerSpec.__annotations__.items() if name != "window"}
_TENSORS = (*QuantizedWeight._fields, *(f"norm_{name}" for name in NormWeights._fields))
#: Autograd, vmap and torch.jit.trace cannot take a list of tensors, so only a group's later layers are in one.
_SCHEMA = (
    f"(Tensor x, {', '.join(f'Tensor? {name}' for name in _TENSORS)}, Tensor? residual, Tensor?[]? later_weights, "
    f"int[]? window, str mode, {', '.join(f'{kind} {name}' for name, kind in _OPTIONS.items())}) -> Tensor"
)
_BIAS = 1 + _TENSORS.index("bias")


def bind(spec: LayerSpec, weights: Weights, norms: NormWeights) -> backends.Call:
    """`call(x, residual=None)` on the back end for these weights. It gives their outputs side by side."""
    backend = backends.select(weights[0].codes.device)
    bind_one = backend.linear if spec.window is None else backend.conv
    if (joined := concatenated(weights)) is not None:
        return bind_one(spec, joined, norms)
    calls, sizes = [bind_one(spec, weight, norms) for weight in weights], [len(weight.codes) for weight in weights]

    def one_by_one(x: Tensor, residual: Tensor | None = None) -> Tensor:
        residuals = [None] * len(calls) if residual is None else residual.split(sizes, dim=-1)
        return torch.cat([call(x, part) for call, part in zip(calls, residuals, strict=True)], dim=-1)

    return one_by_one


def apply(spec: LayerSpec, weights: Weights, norms: NormWeights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """What `bind` computes, as one registered op. Only a lone layer with nothing fused passes a gradient."""
    tensors = x, *weights[0], *norms, residual, [tensor for weight in weights[1:] for tensor in weight] or None
    options = [getattr(spec, name) for name in _OPTIONS]
    if (window := spec.window) is None:
        return _linear(*tensors, None, "", *options)
    sizes = [*window.kernel, *window.stride, *window.dilation, *window.before, *window.after, window.groups]
    return _conv(*tensors, sizes, window.mode, *options)


def int8_layer(x: Tensor, spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    """One layer, on floats or codes: from [..., K] to [..., N], or from [B, C, H, W] to [B, N, H', W']."""
    if not needs_dispatcher(x, weight.bias):
        return _run(spec, [weight], NO_NORMS, x)
    if torch.compiler.is_compiling() or not is_transformed():
        return apply(spec, [weight], NO_NORMS, x)
    # torch.func cannot use a registered gradient, so the op's values get the derivatives of the float layer.
    bias = None if weight.bias is None else weight.bias.float()
    out = apply(spec, [weight._replace(bias=None if bias is None else bias.detach())], NO_NORMS, x.detach())
    if not (x.is_floating_point() and out.is_floating_point()):
        return out
    if (window := spec.window) is None:
        floats = F.linear(x.float(), _float_weight(spec, weight), bias)
    else:
        padded, filters = reference.padded(x.float(), window, 0), _float_weight(spec, weight)
        floats = F.conv2d(padded, filters, bias, window.stride, 0, window.dilation, window.groups)
    return out + (floats - floats.detach()).to(out.dtype)


def _float_weight(spec: LayerSpec, weight: QuantizedWeight) -> Tensor:
    if spec.window is None:
        return weight.matrix(spec.rotate, spec.in_features, spec.block)
    return conv.float_weight(weight, spec.rotate, spec.window, spec.in_features)


def _run(spec: LayerSpec, weights: Weights, norms: NormWeights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return bind(spec, weights, norms)(x, residual) if x.numel() else _empty(spec, weights, norms, x)


def _empty(spec: LayerSpec, weights: Weights, norms: NormWeights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    n = sum(weight.codes.shape[0] for weight in weights)
    if spec.window is None:
        return x.new_empty((*x.shape[:-1], n), dtype=spec.out_dtype)
    size = spec.window.output(spec.window.padded(x.shape[2:]))
    out = x.new_empty((x.shape[0], *size, n) if spec.channels_last else (x.shape[0], n, *size), dtype=spec.out_dtype)
    return out.permute(0, 3, 1, 2) if spec.channels_last else out


def _records(x: Tensor, *arguments: Any) -> tuple[LayerSpec, Weights, NormWeights, Tensor, Tensor | None]:
    """The arguments of `apply`, from those of the registered op."""
    residual, later, sizes, mode, *options = arguments[len(_TENSORS) :]
    window = sizes and Window._make((*zip(sizes[:-1:2], sizes[1::2], strict=True), sizes[-1], mode))
    spec, step = LayerSpec(window=window, **dict(zip(_OPTIONS, options, strict=True))), len(QuantizedWeight._fields)
    tensors = [*arguments[:step], *(later or ())]
    weights = [QuantizedWeight(*tensors[at : at + step]) for at in range(0, len(tensors), step)]
    return spec, weights, NormWeights(*arguments[step : len(_TENSORS)]), x, residual


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.spec, weights, norms, x, residual = _records(*inputs)
    is_fused = ctx.spec.activation or ctx.spec.norm or ctx.spec.gate or any(t is not None for t in (residual, *norms))
    ctx.x_shape, ctx.is_fused = x.shape, bool(is_fused) or len(weights) > 1
    ctx.save_for_backward(*weights[0]._replace(bias=None))


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_fused:
        raise RuntimeError(
            "this graph was traced without gradients, and its fused layers pass none; trace it with them"
        )
    window, grads = ctx.spec.window, {}
    if ctx.needs_input_grad[0]:
        weight = _float_weight(ctx.spec, QuantizedWeight(*ctx.saved_tensors)).to(grad.dtype)
        grads[0] = grad @ weight if window is None else conv.input_gradient(grad, ctx.x_shape, weight, window)
    if ctx.needs_input_grad[_BIAS]:
        grads[_BIAS] = grad.movedim(-1 if window is None else 1, 0)[..., None].flatten(1).sum(dim=1)
    return tuple(map(grads.get, range(len(ctx.needs_input_grad))))


def _register(name: str) -> torch.library.CustomOpDef:
    op = torch.library.custom_op(name, lambda *values: _run(*_records(*values)), mutates_args=(), schema=_SCHEMA)
    op.register_fake(lambda *values: _empty(*_records(*values)))
    op.register_autograd(_backward, setup_context=_save)
    return op


_linear, _conv = _register("tritonq::linear"), _register("tritonq::conv")
