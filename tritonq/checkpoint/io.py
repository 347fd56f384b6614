"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from tritonq.checkpoint import brevitas, companions, compressed_tensors, export, files, native
from tritonq.checkpoint.header import FORMAT
from tritonq.checkpoint.restore import TRANSIENT, Contents, named, restore, transient_buffers
from tritonq.core.config import FORMATS
from tritonq.core.errors import CheckpointError, InputError
from tritonq.integrations import hub, offload, registration
from tritonq.nn.layer import int8_layers
from tritonq.ops.checks import check_module, usable_device

_NO_MODEL = "it does not describe its model; pass the model to load into"


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: Literal["tritonq", "compressed-tensors", "compressed-tensors-rotated"] = "tritonq",
) -> None:
    """Write a converted model into the folder `path`. A failure leaves an earlier checkpoint there whole.

    The folder also gets a model card, and the tokenizer or processor of the place that the model was loaded from.
    "compressed-tensors" is for vLLM and SGLang, and takes a model that was converted with that `format`.
    "compressed-tensors-rotated" also keeps the rotation, which vLLM runs on one GPU if no such layer has a bias.
    """
    check_module("save", model)
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer; call tritonq.convert on it first")
    if format == FORMAT:
        native.save(model, _path(path))
    else:
        export.save(model, _path(path), format)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    revision: str | None = None,
) -> Any:
    """Read a checkpoint of ours, of compressed-tensors' W8A8 or of Brevitas', and return the model.

    Args:
        path: its folder, its name on the hub as "owner/name", or a Brevitas JSON file.
        model: the model to load into: float or converted, on any device or on the meta device. It is left as it is
            if the checkpoint does not fit it. A model from transformers or diffusers need not be given.
        device: where the model is to be. By default a given one stays where it is, and a new one is on the CPU.
        revision: the branch, tag or commit on the hub.
    """
    target = None
    if device is not None:
        target = torch.device("meta") if str(device) == "meta" else usable_device(device)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"load takes a torch.nn.Module to load into, not {type(model).__name__}")
    if model is not None and any(map(offload.is_offloaded, model.modules())):
        raise InputError("the model is offloaded; load first, then offload")
    is_remote = isinstance(path, str) and "/" in path and companions.is_hub_name(path)
    path = _download(str(path), revision) if is_remote else _path(path)
    with named(path), torch.inference_mode(False):
        steps = companions.later_steps(model, path)
        core = _load(path, model if steps is None else model[0].auto_model, target)  # type: ignore[index,arg-type]
        for module, state in (steps or {}).items():
            module.to(target).load_state_dict(state)
    registration.attach(core)
    return core if model is None else model


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(path)


def _download(name: str, revision: str | None) -> Path:
    """The small files come first, so that weights which we cannot read are not fetched."""
    try:
        folder = companions.fetch(name, revision, [files.CONFIG, native.MANIFEST])
    except CheckpointError as error:
        raise CheckpointError(f"there is no checkpoint at {name}: {error}") from error
    with named(Path(name)):
        if not (folder / native.MANIFEST).exists():
            if (quantization := hub.quantization_of(hub.configs_in(folder).get(files.CONFIG, {}))) is None:
                raise CheckpointError(f"{name} is not an int8 checkpoint; for a float model, use tritonq.convert")
            if quantization.get("quant_method") != FORMAT:
                compressed_tensors.schemes_of(quantization)
    return companions.fetch(name, revision, [*companions.PATTERNS, "*.safetensors"])


def _load(path: Path, given: nn.Module | None, target: torch.device | None) -> nn.Module:
    model: Any
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}")
    device, stored = target or torch.device("cpu"), native.find(path)
    if stored is None:
        model, contents, configs = _read_imported(path, given, device)
        restore(model, hub.with_buffers(model, configs, contents), target)
    elif given is None:
        model = _rebuilt(stored, device)
    else:
        restore(model := given, hub.with_buffers(given, stored.configs, native.read(stored, device)), target)
    if given is None and hub.is_pretrained(model):  # `save` finds the tokenizer by it
        model.config.name_or_path = model.name_or_path = str(path.absolute())
    return model


def _rebuilt(stored: native.Stored, device: torch.device) -> Any:
    """From the folder alone, with the config as it is now."""
    if (config := stored.configs.get(files.CONFIG)) is None:
        raise CheckpointError(_NO_MODEL)
    contents, saved = native.read(stored, device), stored.description.get("config") or config
    if hub.settings_in(saved) != hub.settings_in(config):  # buffers such as the rotary table have to follow the edit
        tensors = {name: own for name, own in contents.tensors.items() if not name.startswith(TRANSIENT)}
        contents = contents._replace(tensors=tensors)
    model = hub.skeleton_for(stored.configs, contents.tensors, stored.description.get("adapters"))
    restore(model, hub.with_buffers(model, stored.configs, contents), device)
    if config.get("dtype") not in (None, saved.get("dtype")):
        cast(model, getattr(torch, config["dtype"]))
    return model


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """As `from_pretrained` would have loaded it, which does not round buffers such as the rotary table."""
    tables = transient_buffers(model)
    model.to(dtype)
    for path, table in tables.items():
        owner, _, key = path.rpartition(".")
        model.get_submodule(owner)._buffers[key] = table


def _read_imported(path: Path, model: Any, device: torch.device) -> tuple[nn.Module, Contents, dict[str, Any]]:
    configs = hub.configs_in(path)
    if quantization := hub.quantization_of(configs.get(files.CONFIG, {})):
        compressed_tensors.schemes_of(quantization)
        tensors = files.read_tensors(files.shards_in(path), device)
        is_given, model = model is not None, hub.skeleton(configs, len(tensors)) if model is None else model
        contents = compressed_tensors.contents(model, quantization, tensors)
        if not is_given:
            hub.tie_as_stored(model, contents.tensors)
        return model, contents, configs
    if (entries := brevitas.entries_in(path)) is not None:
        if model is None:
            raise CheckpointError(_NO_MODEL)
        tensors = files.read_tensors([brevitas.weights_beside(entries)], device)
        return model, brevitas.contents(model, files.read_json(entries), tensors), {}
    hint = "; for a float model, use tritonq.convert" if files.CONFIG in configs else f", and no {files.CONFIG}"
    raise CheckpointError(f"it has no {native.MANIFEST}, quantization_config or quant_params.json{hint}")
