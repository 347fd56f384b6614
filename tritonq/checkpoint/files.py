"""Read JSON and safetensors files, and name their faults."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tritonq.core.errors import CheckpointError

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
CONFIG = "config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())  # from bytes, it takes any Unicode encoding and a byte order mark
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} holds a {type(found).__name__}, not an object")
    return found


def inside(folder: Path, name: Any) -> Path:
    if not isinstance(name, str) or name in ("", ".", "..") or any(mark in name for mark in "/\\:\0"):
        raise CheckpointError(f"the checkpoint in {folder} names the file {name!r}, which is not one of that folder's")
    return folder / name


def shards_in(folder: Path) -> list[Path]:
    """As transformers lays them out."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    return shards_of_index(folder / INDEX)


def shards_of_index(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise CheckpointError(f"{index} has no 'weight_map'")
    return sorted({inside(index.parent, name) for name in places.values()})


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """It is read, not mapped. A mapped file would count twice while it is copied, and could change under us."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or is not a safetensors file: {error}") from error


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        return file.offset_keys()


def read_tensors(paths: Iterable[Path], device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for path, names in [(path, names_in(path)) for path in paths]:  # a missing shard shows before any is read
        with _opened(path) as file, torch.device("cpu"):
            for name in names:
                if name in tensors:
                    raise CheckpointError(f"{name!r} is in {path} and in another shard")
                tensors[name] = file.get_tensor(name).to(device, copy=True)  # torch's own memory is aligned
    return tensors
