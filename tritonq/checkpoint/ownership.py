"""Which files of a folder belong to a checkpoint of ours. `save` replaces those and no others."""

import filecmp
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from tritonq.checkpoint import commit, diffusers_models, files, transformers_models
from tritonq.checkpoint.draft import Draft
from tritonq.checkpoint.header import is_ours
from tritonq.core.errors import CheckpointError
from tritonq.introspect.origin import file_checksum

#: The checksum of each file that `save` has written beside the weights and configs. It is ours while it matches.
EXTRAS = "tritonq.extras.json"


def recorded_in(folder: Path) -> dict[str, int]:
    with suppress(CheckpointError):
        checksums = files.read_json(folder / EXTRAS)
        if all(isinstance(checksum, int) for checksum in checksums.values()):
            return checksums
    return {}


def files_in(folder: Path) -> set[str]:
    """The names of the files that belong to our checkpoint. A file that cannot be read does not count."""
    paths: list[Path] = []
    for name, checksum in recorded_in(folder).items():
        with suppress(CheckpointError):
            if (path := files.below(folder, name)).is_file() and file_checksum(path) == checksum:
                paths.append(path)
        paths.append(folder / EXTRAS)
    manifest = None
    with suppress(CheckpointError, KeyError, TypeError):
        if is_ours(data := files.read_json(folder / files.MANIFEST)):
            paths.append(folder / files.MANIFEST)
            names, manifest = [*data["shards"], data.get("index")], data
            paths += [files.inside(folder, name) for name in names if str(name).startswith("tritonq-")]
    for index in (folder / files.INDEX, folder / diffusers_models.INDEX):
        with suppress(CheckpointError):
            if (shards := files.shards_of_index(index)) and all(path.name.startswith("tritonq-") for path in shards):
                paths += [index, *shards]
    with suppress(CheckpointError):
        has_generation_config = manifest is None or transformers_models.GENERATION in manifest.get("configs", ())
        paths += _described_by_config(folder, has_generation_config)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def _described_by_config(folder: Path, has_generation_config: bool) -> list[Path]:
    """The files of the checkpoint or export that config.json describes. Only our weights have checksums."""
    config = files.read_json(folder / files.CONFIG)
    if (quantization := transformers_models.quantization_of(config)) is None:
        return []
    weights: list[Path] = []
    with suppress(CheckpointError):
        listed = transformers_models.weights_of(folder, config)
        is_version_1 = is_ours(quantization) and quantization.get("version") == 1
        weights = [path for path in listed if is_version_1 or _has_checksums(path)]
        index = folder / (diffusers_models.INDEX if diffusers_models.describes(config) else files.INDEX)
        if weights and files.shards_of_index(index) == listed:
            weights.append(index)
    if not (weights or is_ours(quantization)):
        return []
    paths = [folder / files.CONFIG, *weights]
    if has_generation_config:
        paths.append(folder / transformers_models.GENERATION)
    return paths


def _has_checksums(path: Path) -> bool:
    with suppress(CheckpointError):
        return files.CHECKSUMS in files.metadata_in(path)
    return False


def check_free(folder: Path, names: Iterable[str], ours: Collection[str]) -> None:
    """Raise if one of the `names` is taken by a file that is not among `ours`."""
    if taken := [name for name in names if name not in ours and os.path.lexists(folder / name)]:
        is_float_model = files.CONFIG in taken and transformers_models.has_float_model(folder)
        what = "a float model" if is_float_model else ", ".join(taken)
        raise CheckpointError(
            f"{folder} holds {what}, which tritonq did not write and will not replace; choose another folder"
        )


def check_early(folder: Path, names: Collection[str]) -> None:
    """`check_free` without the lock, so that a refusal leaves nothing behind."""
    commit.read(folder, lambda current: check_free(current, names, files_in(current)))


def check_draft(draft: Draft, ours: Collection[str]) -> None:
    """Raise if the draft would replace a file that is not ours. Identical files pass, except the entry files."""

    def is_there(name: str) -> bool:
        there = draft.folder / name
        return name not in (*ours, *commit.ENTRIES) and there.is_file() and filecmp.cmp(draft.path / name, there, False)

    check_free(draft.folder, [name for name in draft.names() if not is_there(name)], ours)
