"""Keep compiled kernels and the results of self-checks on disk between processes.

They decide what code runs, so an entry counts only if it is whole and nobody but this user could have written it.
Any other entry is a miss, and the caller makes it again.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

#: The compiled kernels, which are the largest entries, take under 1 MiB.
MAX_BYTES = 16 * 2**20

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """`tritonq` in the user's cache. A user without a home gets a private folder among the temporary files."""
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")  # noqa: PTH111 (Path's would raise)
    if not base.startswith("~"):
        return Path(base, "tritonq")
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"tritonq-{_user()}")
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if _is_private(folder.lstat()):
            return folder
    return Path(os.devnull, "tritonq")  # which holds nothing, and cannot be made


def digest(*parts: object) -> str:
    """A name for the entry that depends on these."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def read(name: str) -> bytes | None:
    """What `write` stored under `name`, or None."""
    try:
        stored = read_file(cache_folder() / name, MAX_BYTES, private=True)
    except (OSError, ValueError):
        return None
    data = stored[:-_CHECKSUM_BYTES]
    return data if stored[-_CHECKSUM_BYTES:] == _checksum(name, data) else None


def write(name: str, data: bytes) -> None:
    """Store `data` atomically under a name such as "cpu/abc". A cache that cannot be written is not an error."""
    path = cache_folder() / name
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data + _checksum(name, data))
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


def read_file(path: Path, max_bytes: int, private: bool = False) -> bytes:
    """The contents of a regular file. Raises ValueError for a pipe or a device, which might never end."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file")
        if status.st_size > max_bytes:
            raise ValueError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")
        if private and not _is_private(status):
            raise ValueError(f"another user could have written {path}")
        return file.read(status.st_size)


def _checksum(name: str, data: bytes) -> bytes:
    """It covers the name too, so that one entry cannot be passed off as another."""
    return hashlib.sha256(name.encode() + b"\0" + data).digest()


def _user() -> int:
    return os.geteuid() if os.name == "posix" else 0


def _is_private(status: os.stat_result) -> bool:
    """Windows has neither owners nor modes here; its access lists keep a user's folder private."""
    return os.name != "posix" or (status.st_uid == _user() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
