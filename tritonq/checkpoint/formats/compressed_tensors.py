"""Read compressed-tensors' W8A8, as llm-compressor writes it."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import transformers_models
from tritonq.checkpoint.formats import transforms
from tritonq.checkpoint.formats.imported import REQUANTIZED, contents_of, requantized
from tritonq.checkpoint.restore import Contents
from tritonq.checkpoint.targets import Matcher
from tritonq.core.config import BLOCK, WIDE_BLOCK
from tritonq.core.errors import CheckpointError, TritonqWarning
from tritonq.nn.scaling import Scaling, Stored

FORMAT = "compressed-tensors"

WEIGHTS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel", "dynamic": False, "group_size": None}
DYNAMIC = WEIGHTS | {"strategy": "token", "dynamic": True}

_PRESETS = {name: {"weights": WEIGHTS, "input_activations": DYNAMIC} for name in ("W8A8", "INT8")}

#: A rotation: whether it is of the input or of the output, and the size of its blocks.
Step = tuple[bool, int]


def schemes_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The config's groups. Raises, naming the cause, for one that our kernels cannot run."""
    if (method := config.get("quant_method", FORMAT)) not in (FORMAT, "compressed_tensors"):
        raise CheckpointError(f"it is quantized by {method!r}; tritonq reads its own format, {FORMAT} and Brevitas")
    for key in ("kv_cache_scheme", "sparsity_config", "moe_sparsity_config"):
        if config.get(key) and not (key == "sparsity_config" and config[key].get("format") == "dense"):
            raise CheckpointError(f"it has a {key}, which is not supported")
    list(transforms.transforms_in(config))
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
        input_strategy = inputs.get("strategy") or "tensor"
        has_weight_groups = weights.get("strategy") not in ("channel", "tensor", None) or weights.get("group_size")
        timing, supported_strategy = ("dynamic", "token") if dynamic else ("static", "tensor")
        faults = {
            f"{bits[0]} weights with {bits[1]} inputs": bits != ["int8", "int8"],
            f"the format {layout}": layout != "int-quantized",
            f"weights by {weights.get('strategy')}": bool(has_weight_groups),
            f"{timing} inputs by {inputs.get('strategy')}": input_strategy != supported_strategy,
            "dynamic asymmetric inputs": bool(dynamic) and not inputs.get("symmetric", True),
            "quantized outputs": bool(group.get("output_activations")),
        }
        if any(faults.values()):
            raise CheckpointError(f"its {name} has {next(filter(faults.get, faults))}, which is not supported")
        schemes.append(group)
    return schemes


def _rename(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Give `tensors` the model's names. Returns the name on disk of each module that has another one there."""
    in_memory, on_disk = transformers_models.renamer(model), {}
    for key in list(tensors):
        module, suffix = re.sub(r"(\.\w+_(in|out)put\.weight|\.\w+)$", "", key), ""
        if (new := in_memory(key)) == key:  # a scale or a transform goes where its layer's weight does
            suffix = key.removeprefix(module)
            new = in_memory(f"{module}.weight").removesuffix(".weight") + suffix
        if new != key:
            tensors[new] = tensors.pop(key)
            on_disk[new.removesuffix(suffix) if suffix else new.rpartition(".")[0]] = module
    return on_disk


def contents(model: nn.Module, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> Contents:
    """Which layers are int8 is read from their dtype, as old files misstate their status."""
    schemes, scalings, reasons = schemes_of(config), {}, {}
    on_disk, declared = _rename(model, tensors), list(transforms.transforms_in(config))
    matches = Matcher()
    for name, module in model.named_modules():
        prefix, names = f"{name}." if name else "", (name, on_disk.get(name, name))
        applicable = [
            transform
            for transform in declared
            if matches(transform.targets, names, module) and not matches(transform.ignore, names, module)
        ]
        steps = _steps(prefix, module, applicable, tensors)
        if (codes := tensors.get(f"{prefix}weight")) is None or codes.dtype != torch.int8:
            if isinstance(module, nn.Linear):
                reasons[name] = "float in the checkpoint"
            if steps:
                tensors[f"{prefix}weight"] = _folded(prefix, tensors[f"{prefix}weight"], steps, tensors)
            continue
        ranked = ((matches(group["targets"], names, module), group) for group in schemes)
        closeness, scheme = max(ranked, key=lambda pair: pair[0])
        if not closeness or matches(config.get("ignore") or (), names, module) or not isinstance(module, nn.Linear):
            raise CheckpointError(f"{name!r} has int8 weights, and is not a linear layer that its config targets")
        if codes.shape != module.weight.shape:
            raise CheckpointError(f"{prefix}weight is {list(codes.shape)} there and {list(module.weight.shape)} here")
        scalings[name] = _scaling(prefix, scheme, tensors)
        is_symmetric = all(scheme[part].get("symmetric", True) for part in ("weights", "input_activations"))
        if steps == [(True, BLOCK)] or (steps == [(True, WIDE_BLOCK)] and is_symmetric):
            scalings[name] = scalings[name]._replace(rotate=True, block=steps[0][1])
        elif steps:
            scalings[name], reasons[name] = _requantized(prefix, scalings[name], steps, tensors), REQUANTIZED
    if stray := [key for key, tensor in tensors.items() if tensor.dtype == torch.int8 and ".experts." in key]:
        raise CheckpointError(f"it has int8 experts as layers of their own, such as {stray[0]}, which is not supported")
    if changed := [name for name, reason in reasons.items() if reason == REQUANTIZED]:
        message = f"{len(changed)} layers, such as {changed[0]!r}, were {REQUANTIZED}"
        warnings.warn(message, TritonqWarning, stacklevel=8)
    kept = {key: tensor for key, tensor in tensors.items() if not key.endswith(".inv_freq")}
    return contents_of(model, kept, scalings, reasons)


def _steps(
    prefix: str, module: nn.Module, applicable: list[transforms.Transform], tensors: dict[str, Tensor]
) -> list[Step]:
    """The rotations of one layer. Their matrices are checked and removed from `tensors`."""
    steps = []
    for transform in applicable:
        if not isinstance(module, nn.Linear):
            raise CheckpointError(f"its transform_config rotates {prefix[:-1]!r}, which is not a linear layer")
        size = transform.size or (module.in_features if transform.at_input else module.out_features)
        stored = tensors.pop(key := f"{prefix}{transform.name}.weight", None)
        if stored is not None and not (
            stored.shape == (size, size) and torch.equal(stored.float().cpu(), transforms.matrix(size))
        ):
            raise CheckpointError(f"{key} is not the Hadamard matrix that its transform_config declares")
        steps.append((transform.at_input, size))
    return steps


def _folded(prefix: str, weight: Tensor, steps: list[Step], tensors: dict[str, Tensor]) -> Tensor:
    """`weight` with its rotations multiplied in. The bias in `tensors` is rotated too."""
    result = weight
    for at_input, size in steps:  # the last one declared is the furthest from the layer
        result = transforms.rotated(result, size) if at_input else transforms.rotated(result.T, size).T
        if not at_input and (bias := tensors.get(f"{prefix}bias")) is not None:
            tensors[f"{prefix}bias"] = transforms.rotated(bias, size).to(bias.dtype)
    return result.to(weight.dtype).contiguous()


def _requantized(prefix: str, scaling: Scaling, steps: list[Step], tensors: dict[str, Tensor]) -> Scaling:
    assert scaling.stored is not None
    codes, scale, zero_point = scaling.stored
    weight = (codes.float() - (0 if zero_point is None else zero_point[:, None])) * scale[:, None].float()
    return requantized(_folded(prefix, weight, steps, tensors))


def _scaling(prefix: str, scheme: Mapping[str, Any], tensors: dict[str, Tensor]) -> Scaling:
    """The stored codes and scales of one layer, which are removed from `tensors`."""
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
    input_scale = take("input_scale", 1, static)
    return Scaling(None, input_scale, None if input_zero_point is None else int(input_zero_point), False, stored)
