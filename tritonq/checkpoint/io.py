"""`save` and `load`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.checkpoint import commit, companions, diffusers_models, files, native, transformers_models
from tritonq.checkpoint.formats import brevitas, comfyui, compressed_tensors, export
from tritonq.checkpoint.header import FORMAT
from tritonq.checkpoint.restore import TRANSIENT, Contents, named, restore, transient_buffers
from tritonq.checkpoint.tokenizer import given as given_tokenizer
from tritonq.core.config import FORMATS
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import libraries, offload, origin
from tritonq.nn.layer import int8_layers
from tritonq.ops.checks import check_module, usable_device

_NO_MODEL = "it does not describe its model; pass the model to load into"


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    format: Literal["tritonq", "compressed-tensors", "compressed-tensors-rotated"] = "tritonq",
    *,
    tokenizer: Any = None,
) -> None:
    """Write a converted model into the folder `path`. However it ends, `load` then gives the earlier model or this one.

    It replaces only the files of an earlier checkpoint of ours, and refuses a folder in which others are in the way.
    The folder also gets a model card and `tokenizer`: a tokenizer, a processor or the name of one. By default that is
    the one of the place that the model was loaded from.
    "compressed-tensors" is for vLLM and SGLang, and takes a model that was converted with that `format`.
    "compressed-tensors-rotated" also keeps the rotation, which transformers cannot run. See docs/formats.md.
    """
    libraries.check_not_pipeline("save", model)
    check_module("save", model)
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer; call tritonq.convert on it first")
    if format == FORMAT:
        native.save(model, _path(path), given_tokenizer(tokenizer))
    else:
        export.save(model, _path(path), format, given_tokenizer(tokenizer))


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: torch.device | str | None = None,
    revision: str | None = None,
) -> Any:
    """Read a checkpoint of ours, of compressed-tensors' W8A8, of ComfyUI's int8 or of Brevitas', and return the model.

    Args:
        path: its folder, its name on the hub as "owner/name", ComfyUI's safetensors file, or Brevitas' JSON file.
        model: the model to load into: float or converted, on any device or on the meta device. It is left as it is
            if the checkpoint does not fit it. The folder of a model from transformers, diffusers or
            sentence-transformers needs none.
        device: where the model is to be. By default a given one stays where it is, and a new one is on the CPU.
        revision: the branch, tag or commit on the hub.
    """
    return load_checkpoint(path, model, device, revision, with_pooling=model is None)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module | None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    with_pooling: bool = False,
) -> Any:
    """`load`. Unless `with_pooling` is set, a sentence-transformers folder gives only the transformer within."""
    target = None
    if device is not None:
        target = torch.device("meta") if str(device) == "meta" else usable_device(device)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"load takes a torch.nn.Module to load into, not {type(model).__name__}")
    if model is not None and any(map(offload.is_offloaded, model.modules())):
        raise InputError("the model is offloaded; load first, then offload")
    is_remote = isinstance(path, str) and "/" in path and origin.is_hub_name(path)
    folder = download(origin.Origin(str(path), revision)) if is_remote else _path(path)
    with named(folder), torch.inference_mode(False):
        if with_pooling and (embedder := commit.read(folder, lambda current: _embedder(current, target))) is not None:
            return embedder
        loaded = commit.read(folder, lambda current: _read(current, model, target or torch.device("cpu")))
        contents = transformers_models.with_buffers(loaded.model, loaded.configs, loaded.contents)
        restore(loaded.model, contents, target or (torch.device("cpu") if model is None else None))
        if loaded.dtype is not None:
            cast(loaded.model, loaded.dtype)
        for module, state in loaded.steps.items():
            module.to(target).load_state_dict(state)
    core = loaded.model
    if libraries.is_transformers_model(core) and (model is None or loaded.tokenizer):
        # A later `save` takes the tokenizer from here.
        core.config.name_or_path = core.name_or_path = str(folder.absolute())
        local = origin.Origin(core.name_or_path, checksums=loaded.tokenizer)
        origin.record(core, origin.Origin(str(path), folder.name) if is_remote else local)
    return core if model is None else model


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(path)


def download(source: origin.Origin) -> Path:
    """Fetch a checkpoint from the hub. Its configs are checked first, so unreadable weights are not fetched."""
    name, listings = source.name, [files.CONFIG, files.MANIFEST, "*.safetensors.index.json"]
    try:
        folder = origin.fetch(source, listings, [files.CONFIG, files.INDEX, diffusers_models.INDEX])
        if not (folder / files.CONFIG).exists():
            folder = origin.fetch(source, listings, [files.MANIFEST])
    except CheckpointError as error:
        raise CheckpointError(f"there is no checkpoint at {name}: {error}") from error
    with named(Path(name)):
        config, weights = transformers_models.configs_in(folder).get(files.CONFIG, {}), []
        if (folder / files.MANIFEST).exists():
            weights += files.read_json(folder / files.MANIFEST)["shards"]
        elif (quantization := transformers_models.quantization_of(config)) is None:
            raise CheckpointError(f"{name} is not an int8 checkpoint; for a float model, use tritonq.convert")
        elif quantization.get("quant_method") != FORMAT:
            compressed_tensors.schemes_of(quantization)
        with suppress(CheckpointError):  # reading the folder names the fault
            weights += [path.name for path in transformers_models.weights_of(folder, config)] if config else []
    patterns = [*origin.TOKENIZER_PATTERNS, *companions.PATTERNS, *weights, files.WEIGHTS]
    return origin.fetch(source._replace(revision=folder.name), patterns, [*weights, transformers_models.GENERATION])


def _embedder(folder: Path, device: torch.device | None) -> nn.Module | None:
    """The sentence-transformers model that was saved in `folder`, by `save` or by its own method, if one was."""
    if not (folder / companions.MODULES).exists() or native.find(folder) is None:
        return None
    if (folder / files.MANIFEST).exists() and not files.read_json(folder / files.MANIFEST).get(native.IS_EMBEDDER):
        return None
    native.verify(folder)
    return companions.load_embedder(folder, device or torch.device("cpu"))


class _Loaded(NamedTuple):
    """All that `load` takes from a folder. Reading it changes nothing, so it can be read again."""

    model: Any  # to load into
    contents: Contents
    configs: Mapping[str, Any]
    dtype: torch.dtype | None  # if config.json was edited to name another dtype
    steps: Mapping[nn.Module, dict[str, Tensor]]
    tokenizer: dict[str, int]


def _read(path: Path, given: Any, device: torch.device) -> _Loaded:
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}")
    steps, dtype = companions.later_steps(given, path), None
    model = given if steps is None else given[0].auto_model
    if (stored := native.find(path)) is None:
        model, contents, configs = _read_imported(path, model, device)
    elif model is None:
        configs = stored.configs
        model, contents, dtype = _rebuilt(stored, device)
    else:
        contents, configs = native.read(stored, device), stored.configs
    return _Loaded(model, contents, configs, dtype, steps or {}, origin.tokenizer_files(path))


def _rebuilt(stored: native.Stored, device: torch.device) -> tuple[Any, Contents, torch.dtype | None]:
    """Build the model from the folder's config.json, including any edits to that file."""
    if (config := stored.configs.get(files.CONFIG)) is None:
        raise CheckpointError(_NO_MODEL)
    contents, saved = native.read(stored, device), stored.description.get("config") or config
    if native.is_edited(stored):  # buffers such as the rotary table have to follow the edit
        tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith(TRANSIENT)}
        contents = contents._replace(tensors=tensors)
    model = transformers_models.skeleton_for(stored.configs, contents.tensors, stored.description.get("adapters"))
    is_recast = config.get("dtype") not in (None, saved.get("dtype"))
    return model, contents, getattr(torch, config["dtype"]) if is_recast else None


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast as `from_pretrained` would, which leaves buffers such as the rotary table unrounded."""
    tables = transient_buffers(model)
    model.to(dtype)
    for path, table in tables.items():
        owner, _, key = path.rpartition(".")
        model.get_submodule(owner)._buffers[key] = table


def _read_imported(path: Path, model: Any, device: torch.device) -> tuple[nn.Module, Contents, dict[str, Any]]:
    if path.suffix in (".safetensors", ".sft") and path.is_file():
        if model is None:
            raise CheckpointError(_NO_MODEL)
        return model, comfyui.contents(model, path), diffusers_models.configs_of(model)
    configs = transformers_models.configs_in(path)
    if quantization := transformers_models.quantization_of(configs.get(files.CONFIG, {})):
        compressed_tensors.schemes_of(quantization)
        tensors = files.read_tensors(files.shards_in(path), device)
        is_given = model is not None
        if not is_given:
            model = transformers_models.skeleton(configs, len(tensors))
        contents = compressed_tensors.contents(model, quantization, tensors)
        if not is_given:
            transformers_models.tie_as_stored(model, contents.tensors)
        return model, contents, configs
    if (entries := brevitas.entries_in(path)) is not None:
        if model is None:
            raise CheckpointError(_NO_MODEL)
        tensors = files.read_tensors([brevitas.weights_beside(entries)], device)
        return model, brevitas.contents(model, files.read_json(entries, dict, brevitas.MOST_BYTES), tensors), {}
    hint = "; for a float model, use tritonq.convert" if files.CONFIG in configs else f", and no {files.CONFIG}"
    raise CheckpointError(f"it has no {files.MANIFEST}, quantization_config or quant_params.json{hint}")
