"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from tritonq.checkpoint import brevitas, compressed_tensors, export, files, native
from tritonq.checkpoint.restore import Contents, named, restore
from tritonq.core.config import FORMATS
from tritonq.core.errors import CheckpointError, InputError
from tritonq.integrations import hub, offload, registration
from tritonq.nn.layer import int8_layers
from tritonq.ops.checks import check_module, usable_device


def save(
    model: nn.Module, path: str | os.PathLike[str], format: Literal["tritonq", "compressed-tensors"] = "tritonq"
) -> None:
    """Write a converted model into the folder `path`. A failure leaves an earlier checkpoint there whole.

    "compressed-tensors" is for vLLM and SGLang, and takes a model that was converted with that `format`.
    """
    check_module("save", model)
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer; call tritonq.convert on it first")
    (native.save if format == native.FORMAT else export.save)(model, _path(path))


def load(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, device: torch.device | str | None = None
) -> Any:
    """Read a checkpoint of ours, of compressed-tensors' W8A8 or of Brevitas', and return the model.

    Args:
        path: its folder, or a Brevitas JSON file.
        model: the model to load into: float or converted, on any device or on the meta device. It is left as it is
            if the checkpoint does not fit it. A model from transformers need not be given.
        device: where the model is to be. By default a given one stays where it is, and a new one is on the CPU.
    """
    path, target = _path(path), None
    if device is not None:
        target = torch.device("meta") if str(device) == "meta" else usable_device(device)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"load takes a torch.nn.Module to load into, not {type(model).__name__}")
    if model is not None and any(map(offload.is_offloaded, model.modules())):
        raise InputError("the model is offloaded; load first, then offload")
    with named(path), torch.inference_mode(False):
        model, contents, configs = _read(path, model, target or torch.device("cpu"))
        restore(model, hub.with_buffers(model, configs, contents), target)
    registration.attach(model)
    return model


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(path)


def _read(path: Path, model: Any, device: torch.device) -> tuple[nn.Module, Contents, dict[str, Any]]:
    def built(configs: dict[str, Any], count: int) -> nn.Module:
        if model is None and files.CONFIG not in configs:
            raise CheckpointError("it does not describe its model; pass the model to load into")
        return hub.skeleton(configs, count) if model is None else model

    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}; for one on the hub, pass `snapshot_download(name)`")
    has_manifest = (path / native.MANIFEST).exists()
    config = files.read_json(path / files.CONFIG) if path.is_dir() and (path / files.CONFIG).exists() else {}
    quantization = hub.quantization_of(config)
    by_transformers = (
        quantization and quantization.get("quant_method") == native.FORMAT and "transformers_weights" not in config
    )
    if has_manifest and not by_transformers:
        contents, configs = native.load(path, device)
        return built(configs, len(contents.tensors)), contents, configs
    if quantization:
        (native.check_header if by_transformers else compressed_tensors.schemes_of)(quantization)
        tensors, configs = files.read_tensors(files.shards_in(path), device), hub.configs_in(path)
        model = built(configs, len(tensors))
        if by_transformers:
            return model, Contents(quantization["structure"], tensors), configs
        return model, compressed_tensors.contents(model, quantization, tensors), configs
    if (entries := brevitas.entries_in(path)) is not None:
        model, tensors = built({}, 0), files.read_tensors([brevitas.weights_beside(entries)], device)
        return model, brevitas.contents(model, files.read_json(entries), tensors), {}
    hint = "; for a float model, use tritonq.convert" if config else ""
    raise CheckpointError(f"it has no {native.MANIFEST}, quantization_config or quant_params.json{hint}")
