"""Write a checkpoint's files so that a failure loses nothing."""

import json
import os
import secrets
import shutil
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
    """New files for `folder`. They are written into its subfolder `path`, and only `commit` touches what was there."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / f".tritonq-{secrets.token_hex(4)}"

    def names(self) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def write_json(self, name: str, content: Any) -> None:
        (self.path / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def write_tensors(
        self, tensors: Mapping[str, Tensor], metadata: dict[str, str], stem: str, lone_name: str | None = None
    ) -> dict[str, str]:
        """Returns the file that each is in. Only one shard at a time is on the host."""
        shards: list[list[str]] = [[]]
        places: dict[str, str] = {}
        size = 0
        for name, tensor in tensors.items():
            if size and size + tensor.nbytes > SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += tensor.nbytes
        for number, names in enumerate(shards, start=1):
            file = (
                lone_name if lone_name and len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            )
            safetensors.torch.save_file({name: _own(tensors[name]) for name in names}, self.path / file, metadata)
            _sort_metadata(self.path / file)
            places |= dict.fromkeys(names, file)
        return places

    def write_index(self, name: str, tensors: Mapping[str, Tensor], places: Mapping[str, str]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        self.write_json(name, {"metadata": {"total_size": size}, "weight_map": places})

    def commit(self, key: str, obsolete: Iterable[Path], others_depend: bool) -> None:
        """Move the files in. `key`, which every reader starts from, goes last.

        If readers find other files by fixed names, the folder has no `key` while those change. So a kill in that
        instant leaves a folder that every reader refuses, and never a mix of two checkpoints.
        """
        names = sorted(self.names(), key=lambda name: (name == key, not name.startswith("tritonq-")))
        obsolete = set(obsolete) - {self.folder / name for name in names}
        for name in names:
            (self.path / name).chmod(self.folder.stat().st_mode & 0o666)  # safetensors makes its files private
            _flush(self.path / name)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)

        def move() -> None:
            for name in (name for name in names if (self.path / name).exists()):
                if others_depend and not name.startswith("tritonq-"):
                    for path in (self.folder / key, *obsolete):
                        path.unlink(missing_ok=True)
                (self.path / name).replace(self.folder / name)

        try:
            move()
        except KeyboardInterrupt:
            move()
            raise
        _flush(self.folder)
        for path in obsolete:
            path.unlink(missing_ok=True)


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    draft = Draft(folder)
    try:
        draft.path.mkdir(parents=True)
        yield draft
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write the checkpoint {folder}: {error}") from error
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _own(tensor: Tensor) -> Tensor:
    """The library refuses tensors that share memory."""
    tensor = tensor.detach().to("cpu").contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _sort_metadata(path: Path) -> None:
    """The library writes its keys in any order, and one model should always give the same bytes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))


def _flush(path: Path) -> None:
    if path.is_file() or os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
