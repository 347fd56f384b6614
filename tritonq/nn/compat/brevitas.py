"""Layers from the entries of a Brevitas export: static int8 inputs, asymmetric weights, a float bias."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq.core.errors import InputError
from tritonq.nn.conv import Int8Conv2d
from tritonq.nn.linear import Int8Linear, float_matrix
from tritonq.nn.scaling import Scaling, Stored, check_finite


def values(entry: Mapping[str, Any], key: str, count: int, axis: int | None = None) -> Tensor:
    """`entry[key]` as fp32 [count]. It holds one value, or `count` along `axis` of the shape that the entry gives."""
    for name in (key, f"{key}_shape"):
        if name not in entry:
            raise InputError(f"the entry has no {name!r}")
    shape = entry[f"{key}_shape"]
    try:
        found = torch.as_tensor(entry[key], dtype=torch.float32, device="cpu").flatten()
        size = math.prod(map(int, shape))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{key!r} and its shape must be numbers: {error}") from error
    if len(found) not in (1, size):  # a scale for the whole weight is written with a shape for each channel
        raise InputError(f"{key!r} has {len(found)} values, but '{key}_shape' is {list(shape)}")
    along_axis = axis is None or len(shape) <= 1 or shape[axis] == size
    if size not in (1, count) or not along_axis:
        raise InputError(f"'{key}_shape' is {list(shape)}, which does not fit the layer's {count} channels there")
    if key.endswith("_zp"):
        if not torch.equal(found, found.round()):
            raise InputError(f"{key!r} must be whole numbers")
    elif not ((found > 0) & found.isfinite()).all():
        raise InputError(f"{key!r} must be positive and finite")
    return found.expand(count)


def multiplier_of(entry: Mapping[str, Any], channels: int, is_conv: bool) -> Tensor | None:
    return values(entry, "smoothquant_mul", channels, 1 if is_conv else -1) if "smoothquant_mul" in entry else None


def scaling_of(entry: Mapping[str, Any], weight: Tensor, channels: int) -> Scaling:
    """Quantize as `entry` says. The float `weight` has its outputs first, and is smoothed already."""
    if not isinstance(entry, Mapping):
        raise InputError(f"quant_param must be one layer's entry, a dict, not {type(entry).__name__}")
    input_dtype = str(entry.get("input_zp_dtype", "torch.int8"))
    if input_dtype not in ("torch.int8", "torch.uint8"):
        raise InputError(f"'input_zp_dtype' is {input_dtype}; only 8-bit integers are supported")
    if "output_scale" in entry:
        raise InputError("the entry has an 'output_scale', and output quantizers are not supported")
    input_scale = values(entry, "input_scale", 1)
    input_zero_point = int(values(entry, "input_zp", 1)) if "input_zp" in entry else 0
    if input_dtype == "torch.uint8" or input_zero_point > 127:  # the earliest exporter called them all int8
        input_zero_point -= 128
    if not -128 <= input_zero_point <= 127:
        raise InputError(f"'input_zp' is {entry['input_zp']}, outside the range of {input_dtype}")

    check_finite("the float layer", weight)
    column = (-1, *[1] * (weight.dim() - 1))
    scale, zero_point = values(entry, "weight_scale", len(weight), 0).to(weight.device), None
    steps = weight.float() / scale.view(column)
    if "weight_zp" in entry:
        # Files that name the zero point's dtype have taken 128 from it. The sum is rounded as Brevitas rounds it.
        unsigned = values(entry, "weight_zp", len(weight), 0).to(weight.device) + 128 * ("weight_zp_dtype" in entry)
        if ((unsigned < 0) | (unsigned > 255)).any():
            raise InputError("'weight_zp' must be from -128 to 127 with a 'weight_zp_dtype', or 0 to 255 without one")
        steps, zero_point = steps.add_(unsigned.view(column)).round_().sub_(128), unsigned.int() - 128
    stored = Stored(steps.round_().clamp_(-128, 127).to(torch.int8), scale, zero_point)
    multiplier = multiplier_of(entry, channels, weight.dim() > 2)
    return Scaling(multiplier, input_scale, input_zero_point or None, False, stored)


class QuantLinear(Int8Linear):
    """From an nn.Linear with the exported weights, which are smoothed already, and its entry in `quant_params.json`."""

    def __init__(self, layer: nn.Module, quant_param: Mapping[str, Any]) -> None:
        if not isinstance(layer, nn.Linear):
            raise InputError(f"QuantLinear is made from an nn.Linear, not {type(layer).__name__}")
        self._build(layer, scaling_of(quant_param, float_matrix(layer), layer.in_features))

    @classmethod
    def from_float(cls, layer: nn.Module, quant_param: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return cls(layer, quant_param)


class QuantConv2d(Int8Conv2d):
    """From an nn.Conv2d with the exported weights, which are smoothed already, and its entry in `quant_params.json`."""

    def __init__(self, layer: nn.Module, quant_param: Mapping[str, Any]) -> None:
        if not isinstance(layer, nn.Conv2d):
            raise InputError(f"QuantConv2d is made from an nn.Conv2d, not {type(layer).__name__}")
        self._build(layer, scaling_of(quant_param, layer.weight.detach(), layer.in_channels))

    @classmethod
    def from_float(cls, layer: nn.Module, quant_param: Mapping[str, Any]) -> Self:  # type: ignore[override]
        return cls(layer, quant_param)
