"""The stored result for a key: from the user's table, else from a shipped one. A miss never starts a search."""

import functools
import os
import warnings
from pathlib import Path

from tritonq import legacy
from tritonq.backends.cache import cache_folder
from tritonq.backends.triton.tiling import table
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.backends.triton.tiling.table import Entry
from tritonq.core.errors import TritonqWarning

SHIPPED = Path(__file__).parent / "tables"

#: It goes up with each reload. Whoever caches what they looked up puts it in the cache's key.
generation = 0


def user_table() -> Path:
    if named := os.environ.get("TRITONQ_TUNING_TABLE"):
        return Path(os.path.expanduser(named))  # noqa: PTH111 (Path.expanduser raises for a user without a home)
    return cache_folder() / "tuning.json"


def reload() -> None:
    """Read the tables again at the next launch."""
    global generation
    _entries.cache_clear()
    generation += 1


def find(gpu: Gpu, key: Key) -> Entry | None:
    return _entries(gpu).get(key)


def count(gpu: Gpu) -> int:
    return len(_entries(gpu))


def discard(gpu: Gpu, key: Key, cause: Exception) -> None:
    """Stop using an entry whose launch failed."""
    _entries(gpu).pop(key, None)
    warnings.warn(
        f"ignoring the tuned configuration for {key}, which cannot launch: {cause}", TritonqWarning, stacklevel=2
    )


@functools.cache
def _entries(gpu: Gpu) -> dict[Key, Entry]:
    found: dict[Key, Entry] = {}
    for path in (*sorted(SHIPPED.glob("*.json")), user_table()):
        for key, entry in table.read(path).items():
            if (key.gpu, key.triton) != (gpu.name, gpu.triton_version):
                continue
            if not entry.config.fits(gpu, key.m, key.k):
                warnings.warn(f"ignoring {entry.config} in {path}: it does not fit {key}", TritonqWarning, stacklevel=2)
            elif key.op == legacy.SHARED_OP:
                key = key._replace(op="matmul", epilogue=legacy.without_parts(key.epilogue))
                found.setdefault(key, entry._replace(key=key))
            else:
                found[key] = entry
    return found
