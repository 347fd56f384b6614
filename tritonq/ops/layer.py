"""What the registered ops of whole layers share: their arguments as records, and their gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tritonq.core import reference
from tritonq.core.config import Window
from tritonq.core.spec import LayerSpec
from tritonq.core.weight import QuantizedWeight

_WEIGHT = (
    "Tensor codes, Tensor scale, Tensor? bias, Tensor? multiplier, Tensor? input_scale, Tensor? input_zero_point, "
    "Tensor? sums, Tensor? zero_point"
)
OPTIONS = (
    "ScalarType out_dtype, bool rotate, float? x_scale, int x_zero_point, str? activation, float activation_param, "
    "float? out_scale, int out_zero_point"
)
WINDOW = "int[] window, int groups, str mode, bool channels_last"


def names_in(schema: str) -> tuple[str, ...]:
    return tuple(argument.split()[-1] for argument in schema.split(","))


def spec_arguments(spec: LayerSpec, names: tuple[str, ...]) -> list[Any]:
    """The values that `spec` gives to the op arguments with these names."""
    window = spec.window or Window((1, 1))
    sizes = [*window.kernel, *window.stride, *window.dilation, *window.before, *window.after]
    from_window = {"window": [] if spec.window is None else sizes, "groups": window.groups, "mode": window.mode}
    return [from_window[name] if name in from_window else getattr(spec, name) for name in names]


def spec_from(arguments: Mapping[str, Any], in_features: int) -> LayerSpec:
    fields: dict[str, Any] = {name: arguments[name] for name in LayerSpec._fields if name in arguments}
    fields["in_features"] = in_features
    if sizes := fields.pop("window", None):
        pairs = zip(sizes[::2], sizes[1::2], strict=True)
        fields["window"] = Window._make((*pairs, arguments["groups"], arguments["mode"]))
    return LayerSpec(**fields)


def empty_output(x: Tensor, spec: LayerSpec, n: int) -> Tensor:
    if spec.window is None:
        return x.new_empty((*x.shape[:-1], n), dtype=spec.out_dtype)
    size = spec.window.output(spec.window.padded(x.shape[2:]))
    out = x.new_empty((x.shape[0], *size, n) if spec.channels_last else (x.shape[0], n, *size), dtype=spec.out_dtype)
    return out.permute(0, 3, 1, 2) if spec.channels_last else out


def straight_through(
    op: Callable[[Tensor, LayerSpec, QuantizedWeight], Tensor],
    in_float: Callable[[Tensor, Tensor | None], Tensor],
    x: Tensor,
    spec: LayerSpec,
    weight: QuantizedWeight,
) -> Tensor:
    """The values of `op` with the derivatives of `in_float(x, bias)`. torch.func cannot use a registered gradient."""
    out = op(x.detach(), spec, weight._replace(bias=None if weight.bias is None else weight.bias.detach()))
    if not (x.is_floating_point() and out.is_floating_point()):
        return out
    floats = in_float(x.float(), None if weight.bias is None else weight.bias.float())
    floats = reference.activate(floats, spec.activation, spec.activation_param)
    return out + (floats - floats.detach()).to(out.dtype)


def register(
    name: str,
    options: str,
    run: Callable[[Tensor, LayerSpec, QuantizedWeight], Tensor],
    input_gradient: Callable[[Tensor, torch.Size, LayerSpec, QuantizedWeight], Tensor],
    channel_dim: int,
) -> Callable[[Tensor, LayerSpec, QuantizedWeight], Tensor]:
    """Register `tritonq::name(x, *weight, *options)`, and return a function that calls it.

    Rounding counts as the identity, so `input_gradient` is the float layer's.
    """
    schema, option_names = f"Tensor x, {_WEIGHT}, {options}", names_in(options)
    names = names_in(schema)

    def records(x: Tensor, *values: Any) -> tuple[Tensor, LayerSpec, QuantizedWeight]:
        arguments = dict(zip(names, (x, *values), strict=True))
        weight = QuantizedWeight._make(arguments[field] for field in QuantizedWeight._fields)
        return x, spec_from(arguments, x.shape[channel_dim]), weight

    def fake(*values: Any) -> Tensor:
        x, spec, weight = records(*values)
        return empty_output(x, spec, weight.codes.shape[0])

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.spec, weight = records(*inputs)
        ctx.x_shape = x.shape
        ctx.save_for_backward(*weight._replace(bias=None))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        assert ctx.spec.activation is None, "layers fuse an activation only when no gradient is wanted"
        grads = {}
        if ctx.needs_input_grad[names.index("x")]:
            grads["x"] = input_gradient(grad, ctx.x_shape, ctx.spec, QuantizedWeight(*ctx.saved_tensors))
        if ctx.needs_input_grad[names.index("bias")]:
            grads["bias"] = grad.movedim(channel_dim, 0)[..., None].flatten(1).sum(dim=1)
        return tuple(map(grads.get, names))

    op = torch.library.custom_op(
        f"tritonq::{name}", lambda *values: run(*records(*values)), mutates_args=(), schema=f"({schema}) -> Tensor"
    )
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)
    return lambda x, spec, weight: op(x, *weight, *spec_arguments(spec, option_names))
