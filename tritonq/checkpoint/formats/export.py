"""Write compressed-tensors' W8A8, for vLLM and SGLang."""

import itertools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tritonq.calibration.batches import tensors_in
from tritonq.calibration.dummy import dummy_inputs
from tritonq.calibration.quantization_error import typical_error
from tritonq.calibration.trial import trial_of
from tritonq.checkpoint import extras, files, shards, transformers_models
from tritonq.checkpoint.formats import transforms
from tritonq.checkpoint.formats.compressed_tensors import DYNAMIC, FORMAT, WEIGHTS
from tritonq.conversion.dataflow import trace
from tritonq.conversion.folding import foldable
from tritonq.conversion.patches import undo_rescaling
from tritonq.conversion.reverse import check_whole
from tritonq.core.config import BLOCK
from tritonq.core.errors import CheckpointError, InputError, TritonqWarning
from tritonq.introspect import experts, libraries
from tritonq.introspect.copies import sharing_tensors
from tritonq.nn import Int8Experts
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.nn.linear import Int8Linear

if TYPE_CHECKING:
    from transformers import PreTrainedModel


ROTATED = f"{FORMAT}-rotated"

#: transformers would silently skip the rotation. Given this as the name of the weights file, it stops and shows it.
_NOTE = "This model's layers are rotated, which transformers leaves out. Run it with vLLM or tritonq.load."

#: vLLM loads each of these sets as one layer.
_STACKED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _refusal(cause: str) -> InputError:
    return InputError(
        f"{FORMAT} cannot hold this model: {cause}. Convert the float model with format={FORMAT!r} or {ROTATED!r}"
    )


def save(model: "PreTrainedModel", folder: Path, format: str, tokenizer: object) -> None:
    if not libraries.is_transformers_model(model):
        raise InputError(f"{FORMAT} is for models from transformers, and {type(model).__name__} is not one")
    check_whole(model)
    undo_rescaling(model)
    for name, module in model.named_modules():
        if isinstance(module, Int8Experts) or next(experts.candidates(module), None):
            raise InputError(f"the experts in {name!r} cannot be written as {FORMAT}; save it in tritonq's own format")
    layers = int8_layers(model)
    for name, layer in layers.items():
        parent = model.get_submodule(name.rpartition(".")[0])
        if (
            not isinstance(layer, Int8Linear)
            or layer.is_transposed
            or layer.takes_codes
            or isinstance(parent, nn.MultiheadAttention)
        ):
            raise _refusal(f"{name!r} is int8, and only plain nn.Linear layers can be")
        if layer.weight_zero_point is not None:
            raise _refusal(f"{name!r} has asymmetric weights")
        if layer.is_rotated and format != ROTATED:
            raise _refusal(f"{name!r} is rotated, which only {ROTATED!r} keeps")
        if layer.is_rotated and layer.block != BLOCK:
            raise _refusal(f"{name!r} is rotated in blocks of {layer.block}, and not of {BLOCK}")
        if layer.is_rotated and layer.in_features % BLOCK:
            raise _refusal(f"{name!r} is rotated, and its {layer.in_features} inputs are not whole blocks of {BLOCK}")
    config: dict[str, Any] = {"quantization_config": _quantization(model, layers)}
    if is_rotated := "transform_config" in config["quantization_config"]:
        config["transformers_weights"] = _NOTE
    folded, configs = _folded(model, layers), transformers_models.configs_of(model)
    tensors = transformers_models.under_original_names(model, _tensors(folded, layers))
    reserved = [*configs, files.WEIGHTS, files.INDEX, files.MANIFEST]
    with extras.saving(model, folder, ROTATED if is_rotated else FORMAT, tokenizer, reserved) as draft:
        if (folder / files.MANIFEST).exists():
            raise CheckpointError(f"{folder} holds a checkpoint in tritonq's format; choose another folder")
        metadata = files.metadata_for(tensors)
        places = draft.write_tensors(tensors, metadata, f"tritonq-{shards.identity_of(metadata)}", files.WEIGHTS)
        if files.WEIGHTS not in places.values():
            draft.write_index(files.INDEX, tensors, places)
        for name, settings in configs.items():
            draft.write_json(name, settings | (config if name == files.CONFIG else {}))
    if biased := [name for name, layer in layers.items() if layer.is_rotated and layer.bias is not None]:
        warnings.warn(
            f"vLLM cannot run this export, as the rotated layer {biased[0]!r} has a bias; "
            f"use tritonq's own format with its vLLM plugin, or convert with format={FORMAT!r}",
            TritonqWarning,
            stacklevel=3,
        )


def _with_original_names(model: nn.Module, names: list[str]) -> list[str]:
    """vLLM matches a config's names against those on disk, and transformers against those in memory."""
    weights = transformers_models.under_original_names(model, {f"{name}.weight": torch.empty(0) for name in names})
    return list(dict.fromkeys([*names, *(key.removesuffix(".weight") for key in weights)]))


def _quantization(model: nn.Module, layers: dict[str, Any]) -> dict[str, Any]:
    def scheme(name: str) -> tuple[bool, bool] | None:
        return (layers[name].input_scale is None, layers[name].input_zero_point is None) if name in layers else None

    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for (parent, module), names in itertools.product(model.named_modules(), _STACKED):
        members = [f"{parent}.{name}" for name in names if name in module._modules]
        if len({(scheme(name), name in layers and layers[name].input_key) for name in members}) > 1:
            raise _refusal(f"vLLM needs {', '.join(members)} to be converted alike, or none of them")
    groups, schemes = {}, list(dict.fromkeys(map(scheme, layers)))
    for number, group_scheme in enumerate(schemes):
        dynamic, symmetric = group_scheme or (True, True)
        inputs = DYNAMIC if dynamic else WEIGHTS | {"strategy": "tensor", "symmetric": symmetric}
        if len(schemes) == 1:
            targets = ["Linear"]
        else:
            targets = _with_original_names(model, [name for name in layers if scheme(name) == group_scheme])
        groups[f"group_{number}"] = {"targets": targets, "weights": WEIGHTS, "input_activations": inputs}
    plain = _with_original_names(model, [name for name in linears if not (name in layers and layers[name].is_rotated)])
    is_rotated = any(layer.is_rotated for layer in layers.values())
    return {
        "quant_method": FORMAT,
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _with_original_names(model, [name for name in linears if name not in layers]),
    } | ({"transform_config": transforms.config_for(plain)} if is_rotated else {})


@torch.no_grad()
def _folded(model: nn.Module, layers: dict[str, Any]) -> nn.Module:
    """A copy of `model` with each multiplier folded into the module before it. Unchanged tensors are shared."""
    smoothed = {name for name, layer in layers.items() if layer.multiplier is not None}
    if not smoothed:
        return model
    if (example := dummy_inputs(model)) is None or (flow := trace(model, [], example)) is None:
        raise _refusal("it is smoothed, and has no input on which its dataflow can be seen")
    folded = sharing_tensors(model)
    for fold in foldable(model, flow):
        if not smoothed >= set(fold.layers) or len({layers[name].input_key for name in fold.layers}) > 1:
            continue
        multiplier, into = layers[fold.layers[0]].multiplier, folded.get_submodule(fold.into)
        scaled = "weight_scale" if isinstance(into, Int8Layer) else "weight"
        for name, offset in ((scaled, fold.offset or 0), ("bias", 0)):
            if (old := getattr(into, name, None)) is not None:
                new = ((old.float() + offset) * multiplier.view(-1, *[1] * (old.dim() - 1)) - offset).to(old.dtype)
                setattr(into, name, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
        for layer in map(folded.get_submodule, fold.layers):
            layer.drop_multiplier()  # type: ignore[operator]
        smoothed -= set(fold.layers)
    if smoothed:
        raise _refusal(f"the multiplier of {min(smoothed)!r} cannot be folded into the module before it")

    def output(of: nn.Module) -> Tensor:
        with trial_of(of, on_copy=True) as trial:
            return tensors_in(trial.run(example.batches[0], example.label))[0]

    if not typical_error(output(folded), output(model)) < 0.25:
        raise InputError(
            f"folding the multipliers changes this model's output; convert it for {FORMAT} with smooth=False"
        )
    return folded


def _tensors(model: "PreTrainedModel", layers: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {key: tensor for key, tensor in shards.distinct_tensors(model)[0].items() if key in model.state_dict()}
    for name in layers:
        layer, least = model.get_submodule(name), torch.finfo(layers[name].float_dtype).tiny * 2**-10
        for key in ("codes", "rotation", "weight_sum"):
            tensors.pop(f"{name}.{key}", None)
        tensors[f"{name}.weight"] = layer.codes[:, : layer.in_features]
        tensors[f"{name}.weight_scale"] = layer.weight_scale[:, None].clamp(min=least).to(layer.float_dtype)
        if layer.is_rotated:
            tensors[f"{name}.{transforms.SCHEME}_input.weight"] = transforms.matrix(BLOCK).to(layer.float_dtype)
        if layer.input_scale is not None:
            tensors[f"{name}.input_scale"] = layer.input_scale.to(layer.float_dtype, copy=True)
        if layer.input_zero_point is not None:
            tensors[f"{name}.input_zero_point"] = layer.input_zero_point.to(torch.int8)
    return tensors
