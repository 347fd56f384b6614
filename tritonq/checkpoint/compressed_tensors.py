"""Read compressed-tensors' W8A8, as llm-compressor writes it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint.imported import contents_of
from tritonq.checkpoint.restore import Contents
from tritonq.core.errors import CheckpointError
from tritonq.nn.scaling import Scaling, Stored

FORMAT = "compressed-tensors"

WEIGHTS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "dynamic": False, "group_size": None}
DYNAMIC = WEIGHTS | {"strategy": "token", "dynamic": True}

_PRESETS = {name: {"weights": WEIGHTS, "input_activations": DYNAMIC} for name in ("W8A8", "INT8")}


def schemes_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The config's groups. One that our kernels cannot run as it stands is refused by name."""
    if (method := config.get("quant_method", FORMAT)) not in (FORMAT, "compressed_tensors"):
        raise CheckpointError(f"it is quantized by {method!r}; tritonq reads its own format, {FORMAT} and Brevitas")
    for key in ("transform_config", "kv_cache_scheme", "sparsity_config", "moe_sparsity_config"):
        if config.get(key) and not (key == "sparsity_config" and config[key].get("format") == "dense"):
            raise CheckpointError(f"it has a {key}, which is not supported")
    schemes = []
    for name, group in config["config_groups"].items():
        if isinstance(group, list) and name not in _PRESETS:
            raise CheckpointError(f"its scheme {name} is not supported; only W8A8 with integers is")
        group = _PRESETS[name] | {"targets": group} if isinstance(group, list) else group
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        layout, dynamic = group.get("format") or config.get("format"), inputs.get("dynamic", False)
        bits = [
            f"{part.get('type', 'int')}{part.get('num_bits', 8)}" if part else "float" for part in (weights, inputs)
        ]
        faults = {
            f"{bits[0]} weights with {bits[1]} inputs": bits != ["int8", "int8"],
            f"the format {layout}": layout != "int-quantized",
            f"weights by {weights.get('strategy')}": weights.get("strategy") not in ("channel", "tensor", None)
            or bool(weights.get("group_size")),
            f"{'dynamic' if dynamic else 'static'} inputs by {inputs.get('strategy')}": (
                inputs.get("strategy") or "tensor"
            )
            != ("token" if dynamic else "tensor"),
            "dynamic asymmetric inputs": bool(dynamic) and not inputs.get("symmetric", True),
            "quantized outputs": bool(group.get("output_activations")),
        }
        if any(faults.values()):
            raise CheckpointError(f"its {name} has {next(filter(faults.get, faults))}, which is not supported")
        schemes.append(group)
    return schemes


def _matches(patterns: Sequence[str], name: str, module: nn.Module) -> int:
    """How closely: 3 by name, 2 by a regular expression, 1 by class."""
    classes = {kind.__name__ for kind in type(module).__mro__}
    try:
        by_expression = any(each.startswith("re:") and re.match(each[3:], name) for each in patterns)
    except re.error as error:
        raise CheckpointError(f"its config has a bad pattern: {error}") from error
    return 3 if name in patterns else 2 if by_expression else int(bool(classes & set(patterns)))


def contents(model: nn.Module, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> Contents:
    """Which layers are int8 is read from their dtype, as old files misstate their status."""
    schemes, scalings, reasons = schemes_of(config), {}, {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if (codes := tensors.get(f"{prefix}weight")) is None or codes.dtype != torch.int8:
            if isinstance(module, nn.Linear):
                reasons[name] = "float in the checkpoint"
            continue
        closeness, scheme = max(
            ((_matches(own["targets"], name, module), own) for own in schemes), key=lambda pair: pair[0]
        )
        if not closeness or _matches(config.get("ignore") or (), name, module) or not isinstance(module, nn.Linear):
            raise CheckpointError(f"{name!r} has int8 weights, and is not a linear layer that its config targets")
        if codes.shape != module.weight.shape:
            raise CheckpointError(f"{prefix}weight is {list(codes.shape)} there and {list(module.weight.shape)} here")
        scalings[name] = _scaling(prefix, scheme, tensors)
    if stray := [key for key, own in tensors.items() if own.dtype == torch.int8 and ".experts." in key]:
        raise CheckpointError(f"it has int8 experts as layers of their own, such as {stray[0]}, which is not supported")
    return contents_of(
        model, {key: own for key, own in tensors.items() if not key.endswith(".inv_freq")}, scalings, reasons
    )


def _scaling(prefix: str, scheme: Mapping[str, Any], tensors: dict[str, Tensor]) -> Scaling:
    """It takes the layer's entries out of `tensors`."""
    codes, inputs = tensors.pop(f"{prefix}weight"), scheme["input_activations"]

    def take(key: str, count: int, needed: bool) -> Any:
        tensor = tensors.pop(prefix + key, None)  # old files also hold the zero points of symmetric schemes
        if not needed:
            return None
        if tensor is None or tensor.numel() not in (1, count):
            raise CheckpointError(f"its scheme needs {prefix}{key}, with 1 or {count} values")
        return tensor.flatten().expand(count)

    static = not inputs.get("dynamic", False)
    zero_point = take("weight_zero_point", len(codes), not scheme["weights"].get("symmetric", True))
    stored = Stored(codes, take("weight_scale", len(codes), True), zero_point)
    input_zero_point = take("input_zero_point", 1, static and not inputs.get("symmetric", True))
    return Scaling(
        None, take("input_scale", 1, static), None if input_zero_point is None else int(input_zero_point), False, stored
    )
