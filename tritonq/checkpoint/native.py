"""Our own format: which files make a checkpoint, as `save` or `save_pretrained` wrote it. See docs/formats.md."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tritonq.checkpoint import companions, extras, files, shards
from tritonq.checkpoint.draft import Draft, drafting
from tritonq.checkpoint.header import FORMAT, NOTE, check_header, is_ours
from tritonq.checkpoint.restore import Contents, named
from tritonq.core.errors import CheckpointError, TritonqWarning
from tritonq.integrations import adapters, diffusion, hub

MANIFEST = "tritonq.json"


class Stored(NamedTuple):
    """A checkpoint whose tensors have not been read yet."""

    paths: list[Path]
    description: dict[str, Any]
    configs: dict[str, Any]  # as they are now, by the names of their files


def pack(model: nn.Module) -> tuple[shards.Packed, dict[str, Any]]:
    """With the configs from which transformers or diffusers builds the model."""
    configs = hub.configs_of(model) if hub.is_pretrained(model) else diffusion.configs_of(model)
    return shards.pack(model, config=configs.get(files.CONFIG), adapters=adapters.describe(model)), configs


def save(whole: nn.Module, folder: Path) -> None:
    model = companions.core_of(whole)
    packed, configs = pack(model)
    if configs:
        hub.check_no_float_model(folder)
    if configs and (fault := hub.fault_in_rebuilding(model, configs, packed)):
        warnings.warn(
            f"this {type(model).__name__} is not the model that its config describes ({fault}), so no config.json is "
            "saved: only `tritonq.load(path, model)` can read the checkpoint, into a model with the same changes",
            TritonqWarning,
            stacklevel=3,
        )
        model, packed, configs = whole, shards.pack(whole), {}
    with drafting(folder) as draft:
        outdated = extras.write(whole, draft, FORMAT, bool(configs))
        places = draft.write_tensors(packed.tensors, packed.metadata, f"tritonq-{packed.header['id']}")
        if configs:
            _write_configs(draft, configs, packed.header, hub.is_pretrained(model))
            draft.write_index(files.INDEX if hub.is_pretrained(model) else diffusion.INDEX, packed.tensors, places)
        header = {key: value for key, value in packed.header.items() if key != "layers"}
        own = {"shards": sorted(set(places.values())), "configs": list(configs)}
        draft.write_json(MANIFEST, header | own)
        draft.commit(files.CONFIG if configs else MANIFEST, [*_earlier_files(folder), *outdated], bool(configs))


def _write_configs(draft: Draft, configs: Mapping[str, Any], header: dict[str, Any], for_transformers: bool) -> None:
    """transformers stops at a file name like NOTE, and shows it. Our quantizer puts the index in its place."""
    ours = {"transformers_weights": NOTE} if for_transformers else {}
    for name, config in configs.items():
        draft.write_json(name, config | ours | {"quantization_config": header} if name == files.CONFIG else config)


def _earlier_files(folder: Path) -> list[Path]:
    """The weights and configs of the checkpoint of ours that the new one replaces."""
    found = []
    with suppress(CheckpointError, KeyError, TypeError):
        manifest = files.read_json(folder / MANIFEST)
        names = [*manifest["shards"], manifest.get("index")]
        found += [files.inside(folder, name) for name in names if str(name).startswith("tritonq-")]
    with suppress(CheckpointError):
        if is_ours(hub.quantization_of(config := files.read_json(folder / files.CONFIG))):
            index = diffusion.INDEX if diffusion.describes(config) else files.INDEX
            found += [folder / name for name in (files.CONFIG, hub.GENERATION, index)]
            found += _weights_of(folder, config)
    return found


def _weights_of(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    """The files that `from_pretrained` would read, whatever other weights lie beside them."""
    if index := config.get("transformers_weights"):
        return files.shards_of_index(files.inside(folder, files.INDEX if index == NOTE else index))
    return files.shards_in(folder, diffusion.WEIGHTS if diffusion.describes(config) else files.WEIGHTS)


def find(folder: Path) -> Stored | None:
    """None if the folder holds no checkpoint of ours."""
    configs = hub.configs_in(folder)
    config = configs.get(files.CONFIG, {})
    header = hub.quantization_of(config)
    manifest = files.read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else None
    if is_ours(header) and (manifest is None or header.get("version") != 1 or _is_by_transformers(folder, config)):
        check_header(header)
        paths = _weights_of(folder, config)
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
        raise CheckpointError(f"{folder / files.CONFIG} is missing, as after a save that was killed")
    paths = [files.inside(folder, name) for name in manifest["shards"]]
    description = shards.description_in(paths, manifest)
    if not manifest["configs"]:
        return Stored(paths, description, {})
    # Version 1 has copies of the configs in its manifest. They count if a kill left the folder's own out of date.
    is_current = is_ours(header) and config.get("transformers_weights", manifest["index"]) == manifest["index"]
    description["config"] = manifest["configs"][files.CONFIG]
    return Stored(paths, description, configs if is_current else manifest["configs"])


def _is_by_transformers(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether `save_pretrained` wrote this checkpoint of version 1."""
    return "transformers_weights" not in config and any((folder / own).exists() for own in (files.WEIGHTS, files.INDEX))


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
