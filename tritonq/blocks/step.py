"""One fused call: int8 layers that read one input, with the modules before and after them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.backends.protocol import has_memory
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
        norm, gate, layers, batch_norm, _, activation = self.members
        if self.spec.x_scale is not None and isinstance(x, Tensor) and x.dtype == torch.int8:
            x = ((x.float() - self.spec.x_zero_point) * self.spec.x_scale).to(self._dtype)
        if norm is not None:
            x = norm(x)
        if gate is not None:
            x, up = x.chunk(2, dim=-1)
            x = gate(x) * up
        y = layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
        y = y if batch_norm is None else batch_norm(y)
        y = y if residual is None else y + residual
        return y if activation is None else activation(y)


def _on_one_row(call: backends.Call, x: Tensor, residual: Tensor | None) -> Tensor:
    """Run a 1-D convolution, by treating its input as an image one pixel high."""
    return call(x[:, :, None], None if residual is None else residual[:, :, None])[:, :, 0]
