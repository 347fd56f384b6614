"""Read JSON and safetensors files, and name their faults."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tritonq.core.errors import CheckpointError

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64}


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


def describe(path: Path) -> dict[str, tuple[torch.dtype, list[int], int]]:
    """The dtype, shape and place of each tensor in a file. The library has checked them against the file's size."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing")
    try:
        with safetensors.safe_open(path, "pt"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or is not a safetensors file: {error}") from error
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{name!r} in {path} is {entry['dtype']}, which is not supported")
    return {
        name: (_DTYPES[own["dtype"]], own["shape"], 8 + length + own["data_offsets"][0])
        for name, own in entries.items()
    }


def read_tensors(paths: Iterable[Path], device: torch.device) -> dict[str, Tensor]:
    """Each into memory of its own. A mapped file would count twice while it is copied, and could change under us."""
    tensors = {}
    for path, entries in [(path, describe(path)) for path in paths]:
        with path.open("rb") as file:
            for name, (dtype, shape, start) in entries.items():
                tensor = torch.empty(shape, dtype=dtype, device="cpu")
                file.seek(start)
                if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                    raise CheckpointError(f"{path} is truncated within {name!r}")
                if name in tensors:
                    raise CheckpointError(f"{name!r} is in {path} and in another shard")
                tensors[name] = tensor.to(device)
    return tensors
