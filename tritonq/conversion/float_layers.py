"""Let a layer that stays float load a state dict in which it is int8."""

import functools
from typing import Any

from torch import nn

from tritonq.core.weight import QuantizedWeight
from tritonq.legacy import HOOK_KEY
from tritonq.nn.linear import float_matrix, is_conv1d

_KEYS = ("codes", "weight_scale", "multiplier", "rotation", "input_scale", "input_zero_point", "weight_sum")


def accept_codes(layer: nn.Module) -> None:
    if (type(layer) is nn.Linear or is_conv1d(layer)) and "weight" in layer._parameters:
        # A registered hook would hold a weak reference to the layer, which breaks copies once that converts after all.
        hooks: Any = layer._load_state_dict_pre_hooks
        hooks[HOOK_KEY] = functools.partial(dequantize_entries, float_matrix(layer).shape[1], is_conv1d(layer))


def dequantize_entries(in_features: int, transposed: bool, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    if all(prefix + key in state_dict for key in ("codes", "weight_scale", "rotation")):
        codes, scale, multiplier, rotation, *_rest = (state_dict.pop(prefix + key, None) for key in _KEYS)
        zero_point = state_dict.pop(prefix + "weight_zero_point", None)
        weights = QuantizedWeight(codes, scale, None, multiplier, zero_point=zero_point)
        matrix = weights.matrix(bool(rotation), in_features, int(rotation))
        state_dict[prefix + "weight"] = matrix.T if transposed else matrix
