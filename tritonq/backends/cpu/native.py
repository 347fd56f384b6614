"""Turn C source into a shared library, and a library's bytes into loaded code, on hardened systems too."""

import contextlib
import ctypes
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tritonq.backends.cache import cache_folder
from tritonq.core.errors import BackendError

#: The time limit for one run of the compiler, which usually takes a few seconds.
SECONDS = 300.0


def compiler_version(command: list[str]) -> str:
    return importlib.metadata.version("ziglang") if "ziglang" in command else _run([*command, "--version"])


def build(command: list[str], source: Path) -> bytes:
    """The shared library that the compiler `command` makes of `source`."""
    if not (parents := _writable_folders()):
        raise BackendError("there is no folder to compile in; set TMPDIR to one that can be written")
    # On Linux the process's own C library supplies malloc and memcpy, which spares Zig seconds of building stubs.
    # GCC must link its helpers, which hold the atomic operations of Arm.
    bare = ["-nostdlib"] if sys.platform == "linux" and "ziglang" in command else []
    with tempfile.TemporaryDirectory(prefix="tritonq-", dir=parents[0], ignore_cleanup_errors=True) as folder:
        _run([*command, "-c", str(source), "-o", "library.o"], folder)
        _run([*command, "-shared", *bare, "library.o", "-o", "library.so"], folder)
        return Path(folder, "library.so").read_bytes()


def load(binary: bytes) -> ctypes.CDLL:
    """Load a private copy of the library, so that no change to the cache can affect a running process."""
    causes = []
    if sys.platform == "linux":
        try:
            return _load_from_memory(binary)
        except OSError as error:
            causes.append(str(error))
    for parent in _writable_folders():
        try:
            with tempfile.TemporaryDirectory(prefix="tritonq-", dir=parent, ignore_cleanup_errors=True) as folder:
                Path(folder, "library.so").write_bytes(binary)
                return ctypes.CDLL(str(Path(folder, "library.so")))
        except OSError as error:
            causes.append(str(error))
    raise BackendError(
        f"the system does not load them ({'; '.join(causes[:2])}); set TMPDIR to a folder that can be written and is "
        "not mounted noexec"
    )


def _load_from_memory(binary: bytes) -> ctypes.CDLL:
    # Pythons that are built for old systems lack `os.memfd_create`. The 1 is MFD_CLOEXEC.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"tritonq", 1)) < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    # It stays open. The loader knows a library by its path, and would return this one for the next with that number.
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(binary)
    return ctypes.CDLL(str(path))


def _writable_folders() -> list[Path]:
    """Folders to compile and load in. In a container with a read-only root, /dev/shm may be the only one."""
    folders = [cache_folder(), Path("/dev/shm")]
    with contextlib.suppress(OSError):
        folders[0].mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        folders.insert(0, Path(tempfile.gettempdir()))
    return [folder.absolute() for folder in folders if os.access(folder, os.W_OK | os.X_OK)]


def _run(command: list[str], folder: str | None = None) -> str:
    """What the compiler prints. All that it writes goes to `folder`."""
    scratch = dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder) if folder else {}
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise BackendError(f"the C compiler cannot start ({error}); `pip install ziglang` brings one") from error
    with process:
        try:
            printed, _ = process.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired as error:
            raise BackendError(f"the C compiler did not finish in {SECONDS:g} s") from error
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)  # a compiler works in processes of its own
    if process.returncode:
        raise BackendError(f"the C compiler failed: {printed.strip()[:400]}")
    return printed
