"""One fused call: int8 layers that read one input, with the modules before and after them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.backends.protocol import has_memory
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.decoder import Projection
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight, concatenated
from tritonq.ops.checks import needs_dispatcher
from tritonq.ops.layer import apply, bind


class Members(NamedTuple):
    """The modules of a step, in the order in which they apply."""

    norm: nn.Module | None
    gate: nn.Module | None
    layers: tuple[Any, ...]
    batch_norm: nn.Module | None
    residual: bool
    activation: nn.Module | None
    is_modulated: bool = False  # each call brings a shift and a scale for the norm, or a gain before the residual


class Step:
    """Call it as `step(x)`, or `step(x, residual)`. It gives the layers' outputs side by side in one tensor.

    An input that the fused call cannot take, such as one of another dtype, goes through the modules one by one.
    """

    def __init__(self, members: Members, spec: LayerSpec, norms: NormWeights) -> None:
        self.members, self.spec, self._norms = members, spec, norms
        first = members.layers[0]
        self.sizes = [layer.weight_shape()[0] for layer in members.layers]
        self._conv = None if isinstance(first, nn.Linear) else first
        self._dtype, self._device = first.float_dtype, first.compute_device
        self._x_dtype = self._dtype if spec.x_scale is None else torch.int8
        self._features, self._outputs = spec.in_features * (2 if spec.gate else 1), sum(self.sizes)
        self._calls: dict[LayerSpec, backends.Call] = {}
        self._joined: list[QuantizedWeight] = []
        # From the last eager call: the kind of its input, the call that was prepared, and the shape of its output.
        self._last: tuple[Any, ...] = (None, None, None)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor) or x.is_nested:
            return self._one_by_one(x, residual)
        if is_traced := needs_dispatcher(x, None):
            call, out_shape = self._prepare(x, True)
        else:
            last_kind, call, out_shape = self._last
            if last_kind != (kind := (x.shape, x.dtype, x.device, self._conv is not None and x.stride())):
                _, call, out_shape = self._last = (kind, *self._prepare(x, x.numel() == 0))
        if call is None or not (residual is None or self._can_add(residual, out_shape, is_traced)):
            return self._one_by_one(x, residual)
        return call(x, residual)

    def with_modulation(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """The step with `norm(x) * (1 + scale) + shift` in the place of its norm."""
        if self._can_modulate(x, self._features, shift, scale):
            return self._call_with(NormWeights(scale.flatten(0, 1), shift.flatten(0, 1)), x, None)
        normed = self.members.norm(x) * (1 + scale) + shift  # type: ignore[misc]
        return self._from_the_layers_on(normed.to(x.dtype), None)

    def with_gain(self, x: Tensor, residual: Tensor, gain: Tensor) -> Tensor:
        """`residual + gain * layer(x)`"""
        out_shape = (*x.shape[:-1], self._outputs)
        if self._can_modulate(x, self._outputs, gain) and self._can_add(residual, out_shape, needs_dispatcher(x, None)):
            return self._call_with(NormWeights(gain=gain.flatten(0, 1)), x, residual)
        return (residual + gain * self._from_the_layers_on(x, None)).to(residual.dtype)

    def _can_modulate(self, x: Tensor, width: int, *vectors: Tensor) -> bool:
        """Whether each has a vector for all of `x` [batch, tokens, features], for each sample or for each token."""
        batch, tokens, features = x.shape
        shapes = (1, 1, width), (batch, 1, width), (batch, tokens, width)
        if (features, x.dtype, x.device) != (self._features, self._dtype, self._device):
            return False
        are_floats = all(part.dtype in FLOAT_DTYPES and part.device == x.device for part in vectors)
        return are_floats and vectors[0].shape in shapes and vectors[0].shape == vectors[-1].shape

    def _call_with(self, norms: NormWeights, x: Tensor, residual: Tensor | None) -> Tensor:
        if needs_dispatcher(x, None):
            return apply(self.spec, self._weights(), norms, x, residual)
        if not self._joined:
            self._joined = self._weights() if (whole := self.as_one_layer()) is None else [whole.weight]
        return bind(self.spec, self._joined, norms)(x, residual)

    def _prepare(self, x: Tensor, is_traced: bool) -> tuple[backends.Call | None, Any]:
        """The call for inputs like `x`, if the fused one can take them, and the shape of its output."""
        shape, spec = x.shape, self.spec
        if self._conv is not None:
            out_shape = self._conv.output_shape(shape)
        else:
            out_shape = (*shape[:-1], self._outputs) if shape and shape[-1] == self._features else None
        if out_shape is None or x.dtype != self._x_dtype or x.device != self._device:
            return None, None
        spec = spec if self._conv is None else self._conv.spec_for(x, spec)
        if is_traced:
            call: backends.Call = functools.partial(apply, spec, self._weights(), self._norms)
        else:
            call = self._calls[spec] = self._calls.get(spec) or bind(spec, self._weights(), self._norms)
        return functools.partial(_on_one_row, call) if isinstance(self._conv, nn.Conv1d) else call, out_shape

    def as_one_layer(self) -> Projection | None:
        """The step as one projection for a back end. None if the layers' weights are not in one buffer."""
        weight = concatenated(self._weights())
        return None if weight is None else Projection(self.spec, weight, self._norms)

    def _can_add(self, residual: object, shape: tuple[int, ...], is_traced: bool) -> bool:
        if not isinstance(residual, Tensor) or residual.is_nested:
            return False
        if not (is_traced or (type(residual) in (Tensor, nn.Parameter) and has_memory(residual))):
            return False  # only the dispatcher knows how to read it
        return residual.shape == shape and residual.dtype == self.spec.out_dtype and residual.device == self._device

    def _weights(self) -> list[QuantizedWeight]:
        return [layer.quantized_weight() for layer in self.members.layers]

    def _one_by_one(self, x: Tensor, residual: Tensor | None) -> Tensor:
        norm, gate = self.members[:2]
        if self.spec.x_scale is not None and isinstance(x, Tensor) and x.dtype == torch.int8:
            x = ((x.float() - self.spec.x_zero_point) * self.spec.x_scale).to(self._dtype)
        if norm is not None:
            x = norm(x)
        if gate is not None:
            x, up = x.chunk(2, dim=-1)
            x = gate(x) * up
        return self._from_the_layers_on(x, residual)

    def _from_the_layers_on(self, x: Tensor, residual: Tensor | None) -> Tensor:
        layers, batch_norm, activation = self.members.layers, self.members.batch_norm, self.members.activation
        y = layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
        y = y if batch_norm is None else batch_norm(y)
        y = y if residual is None else y + residual
        return y if activation is None else activation(y)


def _on_one_row(call: backends.Call, x: Tensor, residual: Tensor | None) -> Tensor:
    """Run a 1-D convolution, by treating its input as an image one pixel high."""
    return call(x[:, :, None], None if residual is None else residual[:, :, None])[:, :, 0]
