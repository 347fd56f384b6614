"""Read JSON and safetensors files, with errors that say what is wrong."""

import functools
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tritonq.core.errors import CheckpointError
from tritonq.core.nesting import is_too_deep

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
MANIFEST = "tritonq.json"

#: Configs nest less than 10 deep, and the index of the largest models has some 20 MB.
MOST_JSON_DEPTH = 64
MOST_JSON_BYTES = 64 << 20

#: In a safetensors file's metadata: the CRC-32 of each tensor, by its name.
CHECKSUMS = "tritonq.crc32"
_SCALES = ("weight_scale", "input_scale", "multiplier")


def read_json(path: Path, kind: type = dict, most_bytes: int = MOST_JSON_BYTES) -> Any:
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise CheckpointError(f"{path} has {size} bytes, and the limit for such a file is {most_bytes >> 20} MiB")
        if not path.is_file():  # a pipe or a device may never end
            raise CheckpointError(f"{path} is not a regular file")
        return parse_json(path.read_bytes(), str(path), kind)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def parse_json(text: str | bytes, label: str, kind: type = dict) -> Any:
    if is_too_deep(text, MOST_JSON_DEPTH):
        raise CheckpointError(f"{label} is nested more than {MOST_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text)  # from bytes, it takes any Unicode encoding and a byte order mark
    except ValueError as error:
        raise CheckpointError(f"{label} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        expected = "an object" if kind is dict else "a list"
        raise CheckpointError(f"{label} holds a {type(value).__name__}, not {expected}")
    return value


def inside(folder: Path, name: object) -> Path:
    if not isinstance(name, str) or name in ("", ".", "..") or any(mark in name for mark in "/\\:\0"):
        raise CheckpointError(f"the checkpoint in {folder} names the file {name!r}, which is not one of that folder's")
    return folder / name


def below(folder: Path, name: str) -> Path:
    """Like `inside`, but `name` may have subfolders."""
    return functools.reduce(inside, name.split("/"), folder)


def shards_in(folder: Path, weights: str = WEIGHTS) -> list[Path]:
    """The paths of the weights, as transformers lays them out."""
    index = folder / f"{weights}.index.json"
    return [folder / weights] if (folder / weights).exists() or not index.exists() else shards_of_index(index)


def shards_of_index(index: Path) -> list[Path]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise CheckpointError(f"{index} has no 'weight_map'")
    return sorted({inside(index.parent, name) for name in places.values()})


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open without mapping. A mapped file would count twice in memory while it is copied, and could change."""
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


def metadata_in(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def main_dtype(paths: Iterable[Path]) -> torch.dtype:
    """The dtype of most of the values in these files, or float32 if that is not one that a model computes in."""
    counts: Counter[str] = Counter()
    for path in paths:
        with _opened(path) as file:
            for part in map(file.get_slice, file.offset_keys()):
                counts[part.get_dtype()] += math.prod(part.get_shape())
    return {"F16": torch.float16, "BF16": torch.bfloat16}.get(
        max(counts, key=counts.__getitem__, default=""), torch.float32
    )


def checksum(tensor: Tensor) -> int:
    """The CRC-32 of the tensor's dtype, shape and bytes."""
    values = tensor.detach().to("cpu").contiguous()
    data: Any = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()
    return zlib.crc32(data, zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode()))


def metadata_for(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
    return {"format": "pt", CHECKSUMS: json.dumps(checksums, separators=(",", ":"))}


def _checked_tensors(path: Path, is_wanted: Callable[[str], bool] | None) -> Iterator[tuple[str, Tensor]]:
    """The wanted tensors, or else those that can be checked. In a file without checksums, those are the scales."""
    with _opened(path) as file:
        checksums = parse_json((file.metadata() or {}).get(CHECKSUMS, "{}"), f"the list of checksums in {path}")
        for name in filter(is_wanted or (lambda name: checksums or name.endswith(_SCALES)), file.offset_keys()):
            with torch.device("cpu"):
                tensor = file.get_tensor(name)
            if checksums and checksums.get(name) != checksum(tensor):
                raise CheckpointError(f"{path} is damaged: {name} does not match its checksum")
            if not checksums and name.endswith(_SCALES) and not tensor.float().isfinite().all():
                raise CheckpointError(f"{path} is damaged: {name} holds NaN or infinity")
            yield name, tensor


def check_tensors(paths: Iterable[Path]) -> None:
    """Check the files that another loader will read, one tensor at a time."""
    for path in paths:
        for _ in _checked_tensors(path, None):
            pass


def read_tensors(
    paths: Iterable[Path], device: torch.device, is_wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, Tensor]:
    tensors = {}
    for path, _ in [(path, names_in(path)) for path in paths]:  # a missing shard shows before any is read
        for name, tensor in _checked_tensors(path, is_wanted):
            if name in tensors:
                raise CheckpointError(f"{name!r} is in {path} and in another shard")
            tensors[name] = tensor.to(device, copy=True)  # torch's own memory is aligned
    return tensors
