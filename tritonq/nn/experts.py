"""The int8 replacement for a module that holds the experts of a mixture as 3-D parameters."""

from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.core.config import BLOCK, round_up
from tritonq.core.errors import InputError
from tritonq.core.weight import QuantizedWeight
from tritonq.introspect.copies import without_matrices
from tritonq.introspect.experts import Layout, candidates, copy_gating, find_layout
from tritonq.nn.layer import Int8Layer, move_weight
from tritonq.nn.replacement import Replacement
from tritonq.nn.scaling import Scaling, quantize_weight
from tritonq.ops.experts import experts


class ExpertsProjection(Int8Layer):
    """One projection of every expert: codes [E, out, in]. The multiplier is [in], or [E, in] for a row to each slot."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, scaling: Scaling) -> None:
        super().__init__()
        self.count, self.out_features, self.in_features = weight.shape
        self._label = f"a projection of {self.count} experts"
        self._store(weight, bias, scaling)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        self.follow_edits()
        weight, rows, slots = self.quantized_weight(), x.shape[0], index.shape[0]
        if x.dim() != 2 or x.shape[1] != self.in_features:
            raise InputError(f"{self._label} takes {self.in_features} features, but got shape {list(x.shape)}")
        if rows != slots and (
            rows == 0 or slots % rows or (weight.multiplier is not None and weight.multiplier.dim() == 2)
        ):
            raise InputError(f"{self._label} got {rows} rows for {slots} choices of an expert")
        out_dtype = self._out_dtype(x, weight.codes)
        if index.device != x.device:
            raise InputError(f"{self._label} is on {x.device}, but the choice of experts is on {index.device}")
        return experts(x, index, weight, self.is_rotated, out_dtype)

    @property
    def dtype(self) -> torch.dtype:
        """Models read this, as they did from the parameter that this module replaces."""
        return self._like.dtype

    @property
    def device(self) -> torch.device:
        return self._like.device

    def weight_shape(self) -> tuple[int, ...]:
        return self.count, self.out_features, self.in_features

    def _laid_out(self, weight: Tensor) -> Tensor:
        return F.pad(weight, (0, -self.in_features % BLOCK))

    def _quantized(self, weight: Tensor, multiplier: Tensor | None, mean: Tensor | None) -> tuple[Tensor, Tensor]:
        return quantize_weight(weight, multiplier, self.is_rotated, round_up(self.in_features, BLOCK))

    def _multiplier_shapes(self) -> list[tuple[int, ...]]:
        return [(self.in_features,), (self.count, self.in_features)]

    def _dequantize(self) -> Tensor:
        rows = QuantizedWeight(self.codes.flatten(0, 1), self.weight_scale.flatten())
        weight = rows.matrix(self.is_rotated, self.in_features).reshape(self.weight_shape())
        return (weight if self.multiplier is None else weight * self.multiplier[..., None, :]).to(self.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{self.count} x ({sizes}), {self._options_repr()}"


class Int8Experts(Replacement):
    """The experts of a mixture, called as the float module was. Make one with `from_float`.

    Each projection is one grouped matmul over all experts. The gating between them is the float module's own code.
    """

    stored_kind = "experts"

    def __init__(self, module: nn.Module, layout: Layout, scalings: Mapping[str, Scaling]) -> None:
        super().__init__()
        self._layout = layout
        for part in layout.parts:
            weight, bias = layout.weight(module, part), getattr(module, f"{part}_bias", None)
            self.add_module(part, ExpertsProjection(weight, bias, scalings[part]).train(module.training))
        copy_gating(module, layout, self)
        self.training = module.training

    @classmethod
    def from_float(cls, module: nn.Module, *, rotate: bool = True) -> Self:
        """An int8 version of a module with `gate_up_proj` (or `up_proj`) and `down_proj`, which is left as it is."""
        if (layout := find_layout(module)) is None:
            raise InputError(f"{type(module).__name__} does not hold or apply experts in a way that Int8Experts knows")
        return cls(module, layout, dict.fromkeys(layout.parts, Scaling(rotate=rotate)))

    @classmethod
    def empty(cls, module: nn.Module, **options: Any) -> Self:
        for layout in candidates(module):
            if layout.transposed == options["transposed"]:
                return cls(without_matrices(module), layout, dict.fromkeys(layout.parts, Scaling()))
        raise InputError(f"{type(module).__name__} holds no such experts")

    def stored_options(self) -> dict[str, Any]:
        return {"transposed": self._layout.transposed}

    def to_float(self) -> None:
        layout, parameters = self._layout, dict(self._parameters)
        for part in layout.parts:
            weight = (projection := getattr(self, part)).float_parameter()
            parameters[part] = nn.Parameter(weight.detach().mT.contiguous()) if layout.transposed else weight
            if projection.bias is not None:
                parameters[f"{part}_bias"] = projection.bias
        self._become(layout.kind, parameters, layout.parts)

    @property
    def layout(self) -> Layout:
        return self._layout

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        modules: Any = self._modules
        return self._layout.mix(self, modules[self._layout.up], modules["down_proj"], *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Hand each projection its share of a float module's state dict."""
        for key in (prefix + part for part in self._layout.parts if prefix + part in state_dict):
            weight = state_dict[key].mT if self._layout.transposed else state_dict[key]
            move_weight(state_dict, key, {f"{key}.weight": weight})
            if f"{key}_bias" in state_dict:
                state_dict[f"{key}.bias"] = state_dict.pop(f"{key}_bias")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
