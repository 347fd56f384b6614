"""Write a checkpoint's files so that a failure loses nothing."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from tritonq.core.errors import CheckpointError

SHARD_BYTES = 2 << 30


class Draft:
    """New files in a folder. Each is written under a name of its own, and only `commit` touches what was there."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.stem = folder, f"tritonq-{secrets.token_hex(4)}"
        self.written: list[Path] = []
        self._renames: list[tuple[Path, Path]] = []

    def path(self, suffix: str, becomes: str | None = None) -> Path:
        self.written.append(path := self.folder / f"{self.stem}{suffix}")
        if becomes is not None:
            self._renames.append((path, self.folder / becomes))
        return path

    def write_json(self, content: Any, suffix: str, becomes: str | None = None) -> str:
        path = self.path(suffix, becomes)
        path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        return path.name

    def write_tensors(self, tensors: Mapping[str, Tensor], lone_name: str | None = None) -> dict[str, str]:
        """Returns the file that each is in. Only one shard at a time is on the host."""
        shards: list[list[str]] = [[]]
        places: dict[str, str] = {}
        size = 0
        for name, tensor in tensors.items():
            if shards[-1] and size + tensor.nbytes > SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += tensor.nbytes
        for number, names in enumerate(shards, start=1):
            becomes = lone_name if len(shards) == 1 else None
            path = self.path(f"-{number:05}-of-{len(shards):05}.safetensors", becomes)
            safetensors.torch.save_file({name: _own(tensors[name]) for name in names}, path, {"format": "pt"})
            path.chmod(self.folder.stat().st_mode & 0o666)  # the library's temporary file is private
            places |= dict.fromkeys(names, becomes or path.name)
        return places

    def commit(self, obsolete: Iterable[Path]) -> None:
        """The first rename makes the new checkpoint the folder's. The old one's files go last."""
        for path in self.written:
            _flush(path)
        self.written = [path for path, _ in self._renames] if self._renames else []
        for path, target in self._renames:
            path.replace(target)
        _flush(self.folder)
        for path in set(obsolete) - {target for _, target in self._renames}:
            path.unlink(missing_ok=True)


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    draft = Draft(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield draft
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write the checkpoint {folder}: {error}") from error
    finally:
        for path in draft.written if folder.is_dir() else ():
            path.unlink(missing_ok=True)


def _own(tensor: Tensor) -> Tensor:
    """The library refuses tensors that share memory."""
    tensor = tensor.detach().to("cpu").contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
