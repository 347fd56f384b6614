"""Replace the checkpoint in a folder so that, at every instant, a reader finds the old one or the new one.

A saver holds the folder's lock and writes the whole new checkpoint into the subfolder DRAFT. It adds a journal of what
to remove, and then deletes the folder's entry files, which every reader starts from. That is the commit: while there is
a journal and no entry file, the draft is the checkpoint. The draft's files are then linked into the folder, so that it
stays whole, and the entry files go last. The next saver finishes these steps if they were cut short.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors

from tritonq.checkpoint import files
from tritonq.checkpoint.draft import Draft
from tritonq.core.errors import CheckpointError
from tritonq.introspect.origin import file_checksum

DRAFT = ".tritonq-draft"
LOCK = ".tritonq-lock"

#: The entry files, in the order of writing. They are deleted in reverse, since a config.json is enough to load from.
ENTRIES = (files.CONFIG, files.MANIFEST)

_JOURNAL = ".journal"
_TEMPORARY = ".temporary"
_MOST_READS = 100

Result = TypeVar("Result")


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Other savers wait until the block ends. The draft is dropped then, unless it has been committed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / LOCK):
            _settle(folder)
            try:
                (folder / DRAFT).mkdir()
                yield Draft(folder, folder / DRAFT)
            finally:
                _settle(folder)
    except (OSError, safetensors.SafetensorError) as error:
        state = "; tritonq.load reads the new one, and the next save moves it into place" if _pending(folder) else ""
        raise CheckpointError(f"cannot write the checkpoint {folder}: {error}{state}") from error


def commit(draft: Draft, replaced: Iterable[str]) -> None:
    """Commit the draft in place of the files `replaced`. Other files stay, even if the draft has their names."""
    new = draft.names()
    old = {name: _checksum(draft.folder / name) for name in sorted(replaced)}
    entries = [name for name in ENTRIES if name in new or name in old]
    draft.write_json(_TEMPORARY, {"old": old, "new": new, "entries": entries})
    for name in new:
        with suppress(PermissionError):  # some file systems have no modes
            (draft.path / name).chmod(draft.folder.stat().st_mode & 0o666)  # safetensors makes its files private
    _flush(*draft.path.rglob("*"), draft.path, draft.folder)
    (draft.path / _TEMPORARY).replace(draft.path / _JOURNAL)
    _flush(draft.path)
    for name in reversed(entries):
        (draft.folder / name).unlink(missing_ok=True)


def read(folder: Path, reader: Callable[[Path], Result]) -> Result:
    """Call `reader` on the folder that holds the checkpoint, and again if a save has replaced that meanwhile."""
    for _ in range(_MOST_READS):
        before = _stamp(folder)
        try:
            result = reader(folder / DRAFT if _pending(folder) else folder)
        except OSError as error:
            if _stamp(folder) == before:
                raise CheckpointError(f"cannot read {folder}: {error}") from error
        except Exception:
            if _stamp(folder) == before:
                raise
        else:
            if _stamp(folder) == before:
                return result
    raise CheckpointError(f"{folder} was saved anew during each of {_MOST_READS} attempts to read it")


def _stamp(folder: Path) -> list[tuple[str, int, int]]:
    """The inodes and times of the entry files and the journal. A save changes these first, and again at its end."""
    stamp = []
    for name in (*ENTRIES, f"{DRAFT}/{_JOURNAL}"):
        with suppress(OSError):
            status = (folder / name).stat()
            stamp.append((name, status.st_ino, status.st_mtime_ns))
    return stamp


def _pending(folder: Path) -> dict[str, Any] | None:
    """The journal of a draft that is committed and not yet in place."""
    if not os.path.isfile(path := folder / DRAFT / _JOURNAL):  # noqa: PTH113, as Path.is_file raises without access
        return None
    journal = files.read_json(path)
    return None if any((folder / name).exists() for name in journal["entries"]) else journal


def _settle(folder: Path) -> None:
    """Put a committed draft in place, and remove the draft. Each step can be repeated."""
    draft = folder / DRAFT
    if (journal := _pending(folder)) is not None:
        _flush(folder)
        for name, checksum in journal["old"].items():
            if (path := files.below(folder, name)).exists() and _checksum(path) == checksum:
                path.unlink()
        others = [name for name in journal["new"] if name not in ENTRIES]
        for names in (others, [name for name in ENTRIES if name in journal["new"]]):
            for name in (name for name in names if not os.path.lexists(files.below(folder, name))):
                _place(draft, name)
            _flush(*{(folder / name).parent for name in names})
    if draft.exists():
        (draft / _JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(draft)


def _place(draft: Path, name: str) -> None:
    target = draft.parent / name
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(draft / name)
    except OSError:  # the file system has no hard links
        shutil.copyfile(draft / name, draft / _TEMPORARY)
        _flush(draft / _TEMPORARY)
        (draft / _TEMPORARY).replace(target)


def _checksum(path: Path) -> int | None:
    """Shows whether the user changed a file after an interrupted save. Weights take too long, so they have none."""
    return None if path.suffix == ".safetensors" else file_checksum(path)


def _flush(*paths: Path) -> None:
    for path in (path for path in paths if path.is_file() or os.name == "posix"):
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
