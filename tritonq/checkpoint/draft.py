"""Write a checkpoint's files into a temporary subfolder."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

SHARD_BYTES = 2 << 30


class Draft:
    """New files for `folder`, which are written into its subfolder `path`."""

    def __init__(self, folder: Path, path: Path) -> None:
        self.folder, self.path = folder, path

    def names(self) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file())

    def write_json(self, name: str, content: object) -> None:
        (self.path / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def write_tensors(
        self, tensors: Mapping[str, Tensor], metadata: dict[str, str], stem: str, lone_name: str | None = None
    ) -> dict[str, str]:
        """Write shards, and return each tensor's file name. Only one shard at a time is in host memory."""
        shards: list[list[str]] = [[]]
        places: dict[str, str] = {}
        size = 0
        for name, tensor in tensors.items():
            if size and size + tensor.nbytes > SHARD_BYTES:
                shards, size = [*shards, []], 0
            shards[-1].append(name)
            size += tensor.nbytes
        for number, names in enumerate(shards, start=1):
            numbered = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            file = lone_name if lone_name and len(shards) == 1 else numbered
            safetensors.torch.save_file({name: _unshared(tensors[name]) for name in names}, self.path / file, metadata)
            _sort_metadata(self.path / file)
            places |= dict.fromkeys(names, file)
        return places

    def write_index(self, name: str, tensors: Mapping[str, Tensor], places: Mapping[str, str]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        self.write_json(name, {"metadata": {"total_size": size}, "weight_map": places})


def _unshared(tensor: Tensor) -> Tensor:
    """`tensor` on the CPU with its storage to itself, since safetensors refuses tensors that share memory."""
    tensor = tensor.detach().to("cpu").contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _sort_metadata(path: Path) -> None:
    """Sort the keys that safetensors writes in any order, so that one model always gives the same bytes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))
