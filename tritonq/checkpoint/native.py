"""Our own format: which files make a checkpoint, as `save` or `save_pretrained` wrote it. See docs/formats.md."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tritonq.checkpoint import companions, diffusers_models, extras, files, shards, structure, transformers_models
from tritonq.checkpoint.draft import Draft
from tritonq.checkpoint.files import MANIFEST
from tritonq.checkpoint.header import FORMAT, NOTE, check_header, is_ours
from tritonq.checkpoint.restore import TRANSIENT, Contents, named
from tritonq.core.errors import CheckpointError, TritonqWarning
from tritonq.introspect import adapters, heads, libraries

#: In the manifest: the model was one of sentence-transformers', and not just the transformer from such a folder.
IS_EMBEDDER = "sentence_transformers"


class Stored(NamedTuple):
    """A checkpoint whose tensors have not been read yet."""

    paths: list[Path]
    description: dict[str, Any]
    configs: dict[str, Any]  # as they are now, by the names of their files


def pack(model: nn.Module) -> tuple[shards.Packed, dict[str, Any]]:
    """The packed model, and the configs from which transformers or diffusers builds it."""
    if libraries.is_transformers_model(model):
        configs = transformers_models.configs_of(model)
    else:
        configs = diffusers_models.configs_of(model)
    return shards.pack(model, config=configs.get(files.CONFIG), adapters=adapters.describe(model)), configs


def save(whole: nn.Module, folder: Path, tokenizer: object) -> None:
    model = companions.core_of(whole)
    packed, configs = pack(model)
    if configs and (fault := transformers_models.fault_in_rebuilding(model, configs, packed)):
        warnings.warn(
            f"this {type(model).__name__} is not the model that its config describes ({fault}), so no config.json is "
            "saved: only `tritonq.load(path, model)` can read the checkpoint, into a model with the same changes",
            TritonqWarning,
            stacklevel=3,
        )
        model, packed, configs = whole, shards.pack(whole), {}
    index = files.INDEX if libraries.is_transformers_model(model) else diffusers_models.INDEX
    reserved = [MANIFEST, *configs, *([index] if configs else [])]
    if index in reserved and index == diffusers_models.INDEX:
        # A diffusers config cannot name the index, so a single weights file would be read instead.
        reserved.append(diffusers_models.WEIGHTS)
    with extras.saving(whole, folder, FORMAT, tokenizer, reserved) as draft:
        places = draft.write_tensors(packed.tensors, packed.metadata, f"tritonq-{packed.header['id']}")
        if configs:
            _write_configs(draft, configs, packed.header, libraries.is_transformers_model(model))
            draft.write_index(index, packed.tensors, places)
        header = {key: value for key, value in packed.header.items() if key != "layers"}
        listing = {"shards": sorted(set(places.values())), "configs": list(configs)}
        draft.write_json(MANIFEST, header | listing | ({} if model is whole else {IS_EMBEDDER: True}))


def _write_configs(draft: Draft, configs: Mapping[str, Any], header: dict[str, Any], for_transformers: bool) -> None:
    """NOTE poses as the weights file, so transformers without tritonq stops and shows it. Our quantizer fixes it."""
    ours = {"transformers_weights": NOTE} if for_transformers else {}
    for name, config in configs.items():
        draft.write_json(name, config | ours | {"quantization_config": header} if name == files.CONFIG else config)


def find(folder: Path) -> Stored | None:
    """None if the folder holds no checkpoint of ours."""
    manifest = files.read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else None
    try:
        configs = transformers_models.configs_in(folder)
    except CheckpointError:
        if manifest is None or manifest.get("configs") != []:
            raise
        configs = {}  # this checkpoint has none, so the file is another program's
    config = configs.get(files.CONFIG, {})
    header = transformers_models.quantization_of(config)
    if is_ours(header) and (manifest is None or header.get("version") != 1 or _is_by_transformers(folder, config)):
        check_header(header)
        paths = transformers_models.weights_of(folder, config)
        return Stored(paths, shards.description_in(paths, header), configs)
    if manifest is None:
        return None
    check_header(manifest)
    if config and manifest["configs"] and not is_ours(header):  # another model has been saved over it
        if header is not None:
            return None
        raise CheckpointError(
            f"{folder / files.CONFIG} describes a float model, and {MANIFEST} an earlier int8 one; "
            "delete the files of the one that you do not want"
        )
    if manifest["version"] > 1 and manifest["configs"]:
        raise CheckpointError(f"{folder / files.CONFIG} is missing")
    paths = [files.inside(folder, name) for name in dict.fromkeys(manifest["shards"])]
    description = shards.description_in(paths, manifest)
    if not manifest["configs"]:
        return Stored(paths, description, {})
    # Version 1 has copies of the configs in its manifest. They count if an interrupted save left config.json stale.
    is_current = is_ours(header) and config.get("transformers_weights", manifest["index"]) == manifest["index"]
    description["config"] = manifest["configs"][files.CONFIG]
    return Stored(paths, description, configs if is_current else manifest["configs"])


def _is_by_transformers(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether `save_pretrained` wrote this checkpoint of version 1."""
    paths = (folder / files.WEIGHTS, folder / files.INDEX)
    return "transformers_weights" not in config and any(path.exists() for path in paths)


def is_edited(stored: Stored) -> bool:
    """Whether config.json has other settings than it was saved with."""
    config = stored.configs.get(files.CONFIG, {})
    saved = stored.description.get("config") or config
    return transformers_models.settings_in(saved) != transformers_models.settings_in(config)


def stored_names(paths: Sequence[Path], description: Mapping[str, Any]) -> set[str]:
    """The entries of the model's state dict that the files can fill."""
    names = {name for path in paths for name in files.names_in(path)}
    names |= {name for name, stored in description["aliases"].items() if stored in names}
    return {name for name in names - shards.guard_ranks(description["structure"]).keys() if TRANSIENT not in name}


def read(stored: Stored, device: torch.device) -> Contents:
    return shards.contents_of(stored.description, files.read_tensors(stored.paths, device))


def verify(folder: Path) -> None:
    """For a loader that reads the files by itself: raise if one is damaged, or is not of this checkpoint."""
    with named(folder):
        if (stored := find(folder)) is None:
            raise CheckpointError("it holds no checkpoint of tritonq's")
        if (folder / files.INDEX).exists() and set(files.shards_of_index(folder / files.INDEX)) != set(stored.paths):
            raise CheckpointError(f"{folder / files.INDEX} is left from an earlier checkpoint; delete it")
        files.check_tensors(stored.paths)
        if is_edited(stored) and transformers_models.can_build(stored.configs[files.CONFIG]):
            model = transformers_models.skeleton(stored.configs, len(stored_names(stored.paths, stored.description)))
            with torch.device("meta"):
                make_empty_layers(model, stored.paths, stored.description)


def make_empty_layers(model: nn.Module, paths: Sequence[Path], description: Mapping[str, Any]) -> dict[str, Any]:
    """Prepare a model for another library's loader to fill. Returns the description, under the model's names."""
    adapters.add(model, description.get("adapters"))
    renamed, aliases = heads.for_head_of(model, description["structure"], description["aliases"])
    structure.rebuild(model, renamed)
    if paths:
        heads.check_complete(model, stored_names(paths, description))
    return {"structure": renamed, "aliases": aliases}
