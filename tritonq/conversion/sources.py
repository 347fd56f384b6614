"""The kinds of float layer that convert: how to tell each, to watch it, and to build its int8 replacement."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.calibration.batches import Padding, undisturbed
from tritonq.calibration.source import Input, Source
from tritonq.config import FLOAT_DTYPES
from tritonq.conversion import offload
from tritonq.nn import routing
from tritonq.nn.experts import Int8Experts
from tritonq.nn.layer import MAX_IN_FEATURES
from tritonq.nn.linear import Int8Linear, float_matrix, is_conv1d

_HARMLESS_METHODS = {"forward", "reset_parameters", "extra_repr"}
_PLAIN_ARITHMETIC = {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul"}


class Scaling(NamedTuple):
    """What calibration gives one projection."""

    multiplier: Tensor | None = None  # [K], or [E, K]
    input_scale: float | None = None


class Convertible(Source):
    def build(self, scalings: Mapping[str, Scaling], rotate: bool) -> nn.Module:
        """The replacement, from each projection's scaling. It needs `loaded`, and leaves the module as it is."""
        raise NotImplementedError

    def loaded(self) -> AbstractContextManager[Any]:
        return offload.loaded(self.module)


class LinearSource(Convertible):
    def weights(self) -> dict[str, Tensor]:
        return {"": float_matrix(self.module)[None]}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(x, Tensor) and x.dim() and x.size(-1) == float_matrix(self.module).shape[1]:
            yield Input("", padding.rows(x), x)

    def build(self, scalings: Mapping[str, Scaling], rotate: bool) -> nn.Module:
        multiplier, input_scale = scalings.get("", Scaling())
        return Int8Linear.from_float(self.module, multiplier=multiplier, rotate=rotate, input_scale=input_scale)


class ExpertsSource(Convertible):
    static = False  # a rarely used expert's range cannot be calibrated

    def __init__(self, module: nn.Module, layout: routing.Layout) -> None:
        super().__init__(module)
        self._layout = layout

    def weights(self) -> dict[str, Tensor]:
        return {part: self._layout.weight(self.module, part) for part in self._layout.parts}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        layout = self._layout
        x, index, _ = layout.bind(args, kwargs)
        rows = x.flatten(end_dim=-2)
        if rows.numel() == 0:
            return
        real = padding.real_rows(x)
        rows, index = rows[real], index.view(len(rows), -1)[real].flatten()
        yield Input(layout.up, rows)
        with self.loaded():
            rows, index = (tensor.to(layout.weight(self.module, layout.up).device) for tensor in (rows, index))
            hidden = layout.hidden(self.module, layout.in_float(self.module, layout.up)(rows, index))
        yield Input("down_proj", hidden, expert=index, sets=layout.experts)

    def build(self, scalings: Mapping[str, Scaling], rotate: bool) -> nn.Module:
        multipliers = {part: scaling.multiplier for part, scaling in scalings.items()}
        return Int8Experts(self.module, self._layout, multipliers, rotate)


def source_of(module: nn.Module, meta_ok: bool = False) -> Convertible | str:
    """How `module` converts, or why an int8 layer would not behave as it does."""
    name, linear = type(module).__name__, isinstance(module, nn.Linear) or is_conv1d(module)
    layout = None if linear else next(routing.candidates(module), None)
    if not linear and layout is None:
        return f"no int8 version of {name}"
    differs = f"{name} is a subclass of Linear, and may compute something else"
    subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear
    if subclass and not _adds_nothing(type(module)):
        return differs
    if offload.is_patched(module):
        return "its forward is patched on the instance"
    plain = {name for name, tensor in module.named_parameters() if type(tensor) is nn.Parameter}
    if layout is not None:
        unusual = not plain >= set(layout.parts)
    else:
        unusual = plain != ({"weight"} if module.bias is None else {"bias", "weight"}) or bool(list(module.buffers()))
    if unusual:
        return "it holds something other than a plain weight and bias (pruned, reparametrized or sharded)"
    if offload.is_on_disk(module):
        return "accelerate keeps it on disk; convert first, then offload"
    source = LinearSource(module) if layout is None else ExpertsSource(module, layout)
    for weight in source.weights().values():
        if (obstacle := _weight_obstacle(weight, meta_ok or offload.is_offloaded(module))) is not None:
            return obstacle
    if meta_ok or not (subclass or layout):
        return source
    with source.loaded(), undisturbed(module):
        if subclass:
            return source if _computes_linear(module) else differs
        layout = routing.find_layout(module)
    return f"{name} applies its experts in a way of its own" if layout is None else ExpertsSource(module, layout)


def _weight_obstacle(weight: Tensor, meta_ok: bool) -> str | None:
    if weight.is_meta and not meta_ok:
        return "its weight is on the meta device"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.numel() == 0:
        return "its weight is empty"
    if weight.shape[-1] > MAX_IN_FEATURES:
        return f"more than {MAX_IN_FEATURES} input features could overflow int32"
    return None


def _adds_nothing(kind: type[nn.Module]) -> bool:
    """Whether a subclass of Linear has no more than its own initialisation, and a forward that can only multiply.

    Such a forward names nothing but the weight, the bias and matmuls, and has no constant, so no state can change it.
    """
    added = {name for base in kind.__mro__ if base not in nn.Linear.__mro__ for name in vars(base)}
    plain = {"__module__", "__doc__", "__init__", "__annotations__", "__firstlineno__", "__static_attributes__"}
    code = getattr(kind.forward, "__code__", None)
    if code is None or not added <= _HARMLESS_METHODS | plain:
        return False
    constants = [value for value in code.co_consts if value is not None and value is not kind.forward.__doc__]
    one_input = len(inspect.signature(kind.forward).parameters) == 2
    return one_input and set(code.co_names) <= _PLAIN_ARITHMETIC and not constants and not code.co_freevars


def _computes_linear(module: Any) -> bool:
    x = torch.randn(3, module.in_features, generator=torch.Generator().manual_seed(0), device="cpu").to(module.weight)
    expected = F.linear(x, module.weight, module.bias).float()
    try:
        error = type(module).forward(module, x).float() - expected
    except RuntimeError:
        return False
    return bool(error.norm() <= max(2 * torch.finfo(x.dtype).eps, 2e-3) * expected.norm())
