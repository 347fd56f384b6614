"""Check a block's modules, and make its steps from them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.blocks import layouts, parts
from tritonq.blocks.step import Members, Step
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.decoder import Projection
from tritonq.core.errors import InputError
from tritonq.core.spec import Norm, NormWeights
from tritonq.introspect import fingerprints, hooks
from tritonq.nn import plans
from tritonq.nn.conv import Int8Conv2d
from tritonq.nn.layer import Int8Layer
from tritonq.nn.linear import Int8Linear

Result = TypeVar("Result")

UNKNOWN = "has a forward that tritonq does not know"

_CPU = torch.device("cpu")
_FORWARDS = (Int8Linear.forward, Int8Conv2d.forward)  # as they are before anyone patches them


class NotFusableError(Exception):
    """Its arguments are a module, and the reason why it cannot be fused. It never reaches the user."""


def is_int8(module: object) -> bool:
    """Whether it is an int8 linear layer or convolution with float input and output."""
    return any(getattr(type(module), "forward", None) is forward for forward in _FORWARDS)


def unary(run: Callable[[Any], Any]) -> Callable[..., Any]:
    """A forward that is `run(x)`. A call with any other arguments is left to the block's own forward."""
    return lambda block, *args, **kwargs: run(args[0]) if len(args) == 1 and not kwargs else NotImplemented


class Planner:
    """Makes a block's steps, and records the modules that they depend on, so that a change to one is noticed."""

    def __init__(self, ignore_hooks: bool = False) -> None:
        self.ignores_hooks = ignore_hooks
        self.steps: list[Step] = []
        self.inspected: list[nn.Module] = []
        self.facts: dict[tuple[object, ...], plans.Fact] = {}
        self.obstacles: list[tuple[object, str]] = []  # the modules that run unfused, each with the reason
        self.recorders: list[Callable[[], bool]] = []  # whether a hook of transformers' is collecting outputs now
        self.remarks: list[str] = []  # what else is fused

    def bypass(self, module: object) -> None:
        """Record that the fused forward will not call `module`. Raises if a hook or a patch needs that call."""
        if not isinstance(module, nn.Module):
            raise NotFusableError(module, "is not a module")
        self.inspected.append(module)
        recorders = [] if self.ignores_hooks else hooks.recorders_on(module)
        if recorders is None:
            raise NotFusableError(module, "is hooked, patched or offloaded")
        self.recorders += recorders

    def inline(self, module: nn.Module, *known: str) -> str:
        """Bypass a module whose forward the plan implements itself. Returns which of the `known` forwards it has."""
        self.bypass(module)
        if (body := fingerprints.name_of(module)) not in known:
            raise NotFusableError(module, UNKNOWN)
        return body

    def read(self, module: nn.Module, kind: type) -> Any:
        """Bypass a module whose layout is of type `kind`, and return that layout."""
        self.bypass(module)
        if layouts.kind_of(module) is not kind:
            raise NotFusableError(module, UNKNOWN)
        return layouts.layout_of(module)

    def rely_on(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(*args)`, and record that the plan holds only while that result stays the same."""
        result = function(*args)
        if not torch.compiler.is_compiling():  # the compiler has guards of its own
            self.facts[function, *map(id, args)] = plans.Fact(function, args, result)
        return result

    def add_dependencies_of(self, other: "Planner") -> None:
        self.inspected += other.inspected
        self.recorders += other.recorders
        self.facts |= other.facts

    def backend(self, layer: Int8Layer) -> backends.Backend | None:
        """The back end for native calls on the layer's device, if there is one. A traced call makes no native calls."""
        is_eager = not (torch.compiler.is_compiling() or self.ignores_hooks)
        device = layer.compute_device
        return backends.select(device) if is_eager and device.type in ("cpu", "cuda") else None

    def skip(self, module: nn.Module) -> None:
        """Bypass a dropout. Raises unless it does nothing."""
        self.bypass(module)
        if not parts.does_nothing(module):
            raise NotFusableError(module, "is in training mode" if isinstance(module, nn.Dropout) else UNKNOWN)

    def attempt(self, plan: Callable[[], Result]) -> Result | None:
        """Return `plan()`. If that part of the block cannot be fused, record the reason and return None."""
        count = len(self.steps)
        try:
            return plan()
        except NotFusableError as error:
            self.steps = self.steps[:count]
            self.obstacles.append((error.args[0], error.args[1]))
            return None

    def step(
        self,
        *layers: nn.Module,
        norm: nn.Module | None = None,
        gate: nn.Module | None = None,
        batch_norm: nn.Module | None = None,
        residual: bool = False,
        activation: nn.Module | None = None,
    ) -> Step:
        """`activation(batch_norm(layers(norm(x))) + residual)` as one call.

        With `gate`, an activation module, the input holds two halves, and the layers get `gate(first) * second`.
        """
        if not layers or (norm is not None and gate is not None):
            raise InputError("a step takes at least one layer, and either a norm or a gate before it")
        return self.step_of(Members(norm, gate, layers, batch_norm, residual, activation))

    def step_of(self, members: Members, takes_codes: bool = False, feeds: Any = None) -> Step:
        """The step for `members`. If it is to hand int8 codes to the next layer, `feeds` is that layer."""
        first = members.layers[0]
        self._check_layers(members)
        spec = first.spec(first.float_dtype)
        tensors: dict[str, Tensor | None] = {}
        if members.norm is not None:
            norm = self.norm(members.norm, spec.in_features, first)
            spec = spec._replace(
                norm=norm.kind, eps=float(norm.eps), offset=1.0 if members.is_modulated else norm.offset
            )
            tensors |= {"weight": norm.weight, "bias": norm.bias}
        if members.gate is not None:
            name, param = self.activation(members.gate)
            spec = spec._replace(gate=name, gate_param=param)
        if members.batch_norm is not None:
            tensors |= self._batch_norm(members.batch_norm, first)
            spec = spec._replace(batch_eps=float(members.batch_norm.eps))  # type: ignore[arg-type]
        if members.activation is not None:
            name, param = self.activation(members.activation)
            spec = spec._replace(activation=name, activation_param=param)
        if takes_codes:
            spec = spec._replace(x_scale=first.input_params().scale)
        if feeds is not None:
            scale, zero_point = feeds.input_params()
            spec = spec._replace(out_dtype=torch.int8, out_scale=scale, out_zero_point=zero_point)
        self.steps.append(step := Step(members, spec, NormWeights(**tensors)))
        return step

    def norm(self, module: nn.Module, width: int, layer: Int8Layer) -> Norm:
        self.bypass(module)
        if (norm := parts.norm_in(module, width)) is None:
            raise NotFusableError(module, "is not a norm that tritonq knows")
        keeps_dtype = fingerprints.name_of(module) == "FP32LayerNorm"
        _check_vectors(module, [norm.weight, norm.bias], layer, FLOAT_DTYPES if keeps_dtype else ())
        return norm

    def tensor(
        self,
        module: nn.Module,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        device: torch.device = _CPU,
    ) -> Tensor | None:
        """Return `tensor`, after checking that a back end can read it in place: the module holds it, as floats."""
        if tensor is not None:
            _check_stored(module, [tensor])
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.device == device and tensor.shape == shape
            if not (is_plain and tensor.dtype in (FLOAT_DTYPES if dtype is None else (dtype,))):
                raise NotFusableError(module, "has a tensor of an unexpected kind, shape or device")
        return tensor

    def projection(self, step: Step) -> Projection:
        if (projection := step.as_one_layer()) is None:
            raise NotFusableError(step.members.layers[0], "has its weights apart from those of the layers beside it")
        return projection

    def _check_layers(self, members: Members) -> None:
        first = members.layers[0]
        for layer in members.layers:
            self.bypass(layer)
            if not is_int8(layer):
                raise NotFusableError(layer, "is float, patched or wrapped by an adapter")
            if "bias" not in layer._parameters:
                raise NotFusableError(layer, "is reparametrized")
            has_prologue = members.norm is not None or members.gate is not None
            if not isinstance(layer, nn.Linear) and (has_prologue or len(members.layers) > 1):
                raise NotFusableError(layer, "is a convolution, which cannot share its input or take a norm or a gate")
            if _input_settings(layer) != _input_settings(first):
                raise NotFusableError(layer, "quantizes its input in another way than the layers beside it")

    def activation(self, module: nn.Module) -> tuple[str, float]:
        self.bypass(module)
        if (activation := parts.activation_in(module)) is None:
            raise NotFusableError(module, "is not an activation that tritonq knows")
        return activation

    def _batch_norm(self, module: Any, layer: Int8Layer) -> dict[str, Tensor | None]:
        self.bypass(module)
        if not parts.is_batch_norm(module, layer):
            raise NotFusableError(module, "is not a BatchNorm with running statistics")
        if module.training:
            raise NotFusableError(module, "is in training mode")
        vectors = {
            "mean": module.running_mean,
            "variance": module.running_var,
            "weight": module.weight,
            "bias": module.bias,
        }
        _check_vectors(module, list(vectors.values()), layer)
        return {f"batch_{name}": vector for name, vector in vectors.items()}


def _input_settings(layer: Any) -> tuple[object, ...]:
    return layer.spec(layer.float_dtype), layer.input_key, layer.compute_device


def _check_vectors(
    module: nn.Module, vectors: list[Tensor | None], layer: Int8Layer, other_dtypes: tuple[torch.dtype, ...] = ()
) -> None:
    """Raise unless they have the layer's dtype and device. With another dtype, the module might change its input's."""
    dtypes = (layer.float_dtype, *other_dtypes)
    for vector in vectors:
        if vector is not None and (vector.dtype not in dtypes or vector.device != layer.compute_device):
            raise NotFusableError(module, "has another dtype or device than its layer")
        if not (vector is None or torch.compiler.is_compiling() or type(vector) in (Tensor, nn.Parameter)):
            raise NotFusableError(module, "has a tensor of an unexpected kind, shape or device")
    _check_stored(module, vectors)


def _check_stored(module: nn.Module, vectors: list[Tensor | None]) -> None:
    stored = [*module._parameters.values(), *module._buffers.values()]
    if not all(vector is None or any(vector is tensor for tensor in stored) for vector in vectors):
        raise NotFusableError(module, "is reparametrized")
