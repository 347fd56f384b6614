"""The self-check: the first time that a kind of kernel is wanted on a GPU, it must match the reference.

A verdict is kept on disk for that GPU, that Triton, that torch and these kernels. An error, such as a full GPU or disk,
may not last, so it counts for this process only. `probes` has the inputs.
"""

import contextlib
import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton

from tritonq.backends import cache
from tritonq.backends.triton import probes
from tritonq.backends.triton.sandbox import HungError, Sandbox, described
from tritonq.backends.triton.tiling.configs import RISKY
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core import reference
from tritonq.core.errors import TritonqWarning

PASSED = "passed"

#: PASSED, or the cause of the failure.
verdicts: dict[tuple[Gpu, str], str] = {}

_lock = threading.Lock()


def passes(gpu: Gpu, device: torch.device, kind: str) -> bool:
    """Whether `kind` may run. A check would break a graph capture, so during one it runs in another process."""
    if (gpu, kind) not in verdicts:
        with _lock:
            verdict = verdicts.get((gpu, kind)) or _stored(gpu, kind)
            if verdict is None:
                needs_sandbox = _is_risky(kind) or torch.cuda.is_current_stream_capturing()
                with contextlib.closing(Sandbox()) as sandbox:
                    verdict = run_check(gpu, device, kind, sandbox if needs_sandbox else None)
            record(gpu, kind, verdict)
    return verdicts[gpu, kind] == PASSED


def record(gpu: Gpu, kind: str, verdict: str) -> None:
    is_new, verdicts[gpu, kind] = verdicts.get((gpu, kind)) != verdict, verdict
    if is_new and verdict != PASSED:
        warnings.warn(
            f"{kind!r} failed its check on {gpu.name} with Triton {triton.__version__}: {verdict}. The plainest "
            "variant that passes runs in its place, and is slower. Please report the output of `tritonq doctor`.",
            TritonqWarning,
            stacklevel=2,
        )


def failures(gpu: Gpu) -> list[str]:
    return [f"{kind} failed its check" for (on, kind), verdict in verdicts.items() if on == gpu and verdict != PASSED]


def run_check(gpu: Gpu, device: torch.device, kind: str, sandbox: Sandbox | None) -> str:
    """Run the check now, and keep its verdict on disk."""
    try:
        if sandbox is not None:
            verdict = sandbox.call(probes.fault, kind, device) or PASSED
        else:
            with ThreadPoolExecutor(1) as thread:  # free of the caller's autocast, dispatch modes and graph pools
                verdict = thread.submit(probes.fault, kind, device).result() or PASSED
    except Exception as error:
        verdict = str(error) if sandbox is not None else described(error)
        if not (isinstance(error, HungError) and _is_risky(kind)):  # other kinds time out only on a busy machine
            return verdict
    cache.write(_entry(gpu, kind), verdict.encode())
    return verdict


def _is_risky(kind: str) -> bool:
    return kind.split()[-1] in RISKY


def _stored(gpu: Gpu, kind: str) -> str | None:
    return (cache.read(_entry(gpu, kind)) or b"").decode() or None


def _entry(gpu: Gpu, kind: str) -> str:
    return f"checks/{cache.digest(gpu, kind, triton.__version__, torch.__version__, _sources())}"


@functools.cache
def _sources() -> str:
    """The kernels, the rules that tile their checks, and the reference that they must match."""
    paths = [*sorted(Path(__file__).parent.rglob("*.py")), Path(reference.__file__)]
    return cache.digest(*(path.read_bytes() for path in paths))
