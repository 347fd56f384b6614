"""Tuning tables on disk: versioned JSON, replaced atomically and merged under a lock."""

import json
import math
import os
import warnings
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tritonq.backends.cache import read_file
from tritonq.backends.triton.tiling.configs import CONFIG_TYPES, Config
from tritonq.backends.triton.tiling.keys import Key
from tritonq.core.errors import TableError, TritonqWarning
from tritonq.core.nesting import is_too_deep

FORMAT = "tritonq-tuning"
VERSION = 1

#: An entry takes about 350 bytes, and its configuration lies 4 levels deep.
MAX_BYTES, MAX_ENTRIES, MAX_DEPTH = 16 * 2**20, 100_000, 32

_LOCK_SECONDS = 60
_HEADER = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": ['


class Entry(NamedTuple):
    """Times are microseconds at the key's M."""

    key: Key
    config: Config
    best_us: float
    default_us: float  # the rule's configuration
    layer_us: float | None = None  # quantize and matmul together; matmul entries only
    float_us: float | None = None  # the float layer that they replace

    @property
    def loses_to_float(self) -> bool:
        return self.layer_us is not None and self.float_us is not None and self.layer_us > self.float_us


class _DamagedError(TableError):
    """The file was one of our tables once, or holds nothing."""


_TIMES = [name for name in Entry._fields if name.endswith("_us")]


def read(path: Path) -> dict[Key, Entry]:
    """The usable entries of a table. It never raises: a missing file is empty, and what is wrong is a warning."""
    try:
        records = _records(path)
    except (TableError, OSError) as error:
        warnings.warn(f"ignoring the tuning table: {error}", TritonqWarning, stacklevel=2)
        return {}
    entries = [_parse(record) for record in records]
    if None in entries:
        first = f"entry {entries.index(None) + 1}: {records[entries.index(None)]!s:.300}"
        message = f"ignoring {entries.count(None)} unreadable entries in the tuning table {path}, such as {first}"
        warnings.warn(message, TritonqWarning, stacklevel=2)
    return {entry.key: entry for entry in entries if entry is not None}


def merge(path: Path, entries: Iterable[Entry]) -> None:
    """Put `entries` into the table, in place of any with the same keys. Whatever else it holds stays."""
    from filelock import FileLock

    new = {entry.key: _record(entry) for entry in entries}
    path = path.resolve()  # write through a link, and lock the one real file
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
            kept = [old for old in _records_to_keep(path) if (entry := _parse(old)) is None or entry.key not in new]
            _write(path, [*kept, *new.values()])
    except OSError as error:
        raise TableError(
            f"cannot write the tuning table {path}: {error}; TRITONQ_TUNING_TABLE names another"
        ) from error


def _records(path: Path) -> list[Any]:
    try:
        data = read_file(path, MAX_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except ValueError as error:
        raise TableError(str(error)) from error
    try:
        text = data.decode(json.detect_encoding(data))
        if is_too_deep(text, MAX_DEPTH):
            raise TableError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")
        table = json.loads(text)
    except ValueError as error:
        ours = FORMAT.encode() in data or _HEADER.encode().startswith(data.rstrip(b"\0"))
        raise (_DamagedError if ours else TableError)(f"{path} is not valid JSON ({error})") from error
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise TableError(f"{path} is not a tritonq tuning table")
    if table.get("version") != VERSION:
        raise TableError(f"{path} has format version {table.get('version')!r}, and this tritonq reads {VERSION}")
    if not isinstance(table.get("entries"), list):
        raise _DamagedError(f"{path} has no list of entries")
    if len(table["entries"]) > MAX_ENTRIES:
        raise TableError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries")
    return table["entries"]


def _records_to_keep(path: Path) -> list[Any]:
    """A damaged table is moved aside. Any other file that we cannot read is somebody's, so that raises."""
    try:
        return _records(path)
    except _DamagedError as error:
        names = (Path(f"{path}.damaged{number or ''}") for number in count())
        aside = path.replace(next(name for name in names if not name.exists()))
        warnings.warn(f"{error}; moved it to {aside} and started a new table", TritonqWarning, stacklevel=3)
        return []


def _write(path: Path, records: list[Any]) -> None:
    """An entry to a line, sorted, so that tables compare well. The caller holds the lock."""
    data = (_HEADER + "\n" + ",\n".join(sorted(map(json.dumps, records))) + "\n]}\n").encode()
    if len(data) > MAX_BYTES or len(records) > MAX_ENTRIES:
        raise OSError(f"it would outgrow the limit of {MAX_BYTES / 2**20:g} MiB or {MAX_ENTRIES:,} entries")
    draft = Path(f"{path}.tmp")
    draft.unlink(missing_ok=True)  # left by a writer that was killed, or a link to some other file
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _record(entry: Entry) -> dict[str, Any]:
    times = {name: time for name, time in entry._asdict().items() if name.endswith("_us") and time is not None}
    return entry.key._asdict() | {"config": entry.config._asdict()} | times


def _parse(record: Any) -> Entry | None:
    try:
        key = Key(*(record[field] for field in Key._fields))
        config = CONFIG_TYPES[key.op](**record["config"])
        times = {name: float(record[name]) for name in _TIMES if record.get(name) is not None}
        entry = Entry(key, config, **times)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    well_typed = all(type(value) is kind for value, kind in zip(key, Key.__annotations__.values(), strict=True))
    positive = all(0 < time < math.inf for time in times.values())
    return entry if well_typed and positive and config.is_well_formed() else None
