"""A process of its own for launches that could hang or crash the GPU. Ending the process ends its kernels too."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tritonq.core.errors import BackendError, first_line

#: For one call, compiling included.
SECONDS = 60.0

_SECONDS_TO_START = 300.0

# `multiprocessing` would import the user's script again, and a fork cannot use CUDA.
_START = "from tritonq.backends.triton.sandbox import serve; serve()"


class HungError(BackendError):
    pass


class Sandbox:
    """It starts with the first call, and again after a call that failed. Close it to free its memory."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """The result of a module-level function. Raises BackendError if it raises, crashes or takes too long."""
        try:
            if self._process is None:
                self._start()
            self._pipe.send((function, args))
            error, result = self._answer(SECONDS)
            if error is not None:
                raise BackendError(error)
        except BaseException:  # after an error the CUDA context may be dead
            self.close()
            raise
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
            self._pipe.close()
            self._log.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START],  # -P: import nothing from the working directory
                stdin=theirs.fileno(),
                stdout=self._log,
                stderr=self._log,
                env=environment,
            )
        self._answer(_SECONDS_TO_START)

    def _answer(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise HungError(f"it did not finish in {seconds:g} s")
        try:
            return self._pipe.recv()
        except (EOFError, OSError) as error:
            self._log.seek(0)
            raise BackendError(f"its process crashed: {self._log.read().strip()[-300:] or 'no message'}") from error


def serve() -> None:
    """Answer calls until the other side is gone."""
    pipe = Connection(sys.stdin.fileno())
    pipe.send(None)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((None, function(*args)))
        except Exception as error:
            pipe.send((described(error), None))


def described(error: BaseException) -> str:
    """Triton wraps the cause in an error for each function on the way, whose message is that function's source."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"[:400]  # type: ignore[arg-type]
