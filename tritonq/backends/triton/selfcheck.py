"""The self-check: before a binary first runs on a GPU, it must match the reference on inputs like the caller's.

Ways to launch, and variants that could hang the GPU, must also pass a fixed probe. A verdict is kept on disk for that
GPU, that Triton, that torch and these kernels. An error, such as a full disk, may not last, so it counts for this
process only.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton

from tritonq.backends import cache
from tritonq.backends.triton import launch, probes
from tritonq.backends.triton.sandbox import HungError, Sandbox, described
from tritonq.backends.triton.steps import Step
from tritonq.backends.triton.tiling.configs import RISKY
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core import attention, decoder, reference
from tritonq.core.errors import TritonqWarning

PASSED = "passed"

_UNBUILT = "does not compile"
_MOST_REMEMBERED = 16_384

#: PASSED, or the cause of the failure: for each kind that was probed, and for the name of each step that failed.
verdicts: dict[tuple[Gpu, str], str] = {}

#: The steps and the binaries that have passed.
proven: set[Hashable] = set()

_lock = threading.RLock()


def allows(gpu: Gpu, device: torch.device, step: Step) -> bool:
    """Whether the step may run. Once a tile has failed, no step runs on it."""
    if (device, step := step.described()) in proven:
        return True
    with _lock:
        if verdicts.get((gpu, step.name), PASSED) != PASSED or (
            _is_risky(step.kind) and not passes(gpu, device, step.kind)
        ):
            return False
        if (verdict := _verdict_on(gpu, device, step)) != PASSED:
            record(gpu, step.name, verdict)
            return False
        if len(proven) >= _MOST_REMEMBERED:
            proven.clear()
        proven.add((device, step))
    return True


def _verdict_on(gpu: Gpu, device: torch.device, step: Step) -> str:
    try:
        binaries = step.compile(device)
        with torch.cuda.device(device):
            for binary in binaries:
                binary.run  # noqa: B018 (this loads it, and raises if the GPU has too little shared memory for it)
    except launch.BUILD_ERRORS as error:
        return f"it {_UNBUILT} ({described(error)})"
    name = " ".join(binary.hash for binary in binaries)
    verdict = PASSED if (gpu, name) in proven else _stored(gpu, name)
    if verdict is None:
        with contextlib.closing(Sandbox()) as sandbox:
            apart = sandbox if torch.cuda.is_current_stream_capturing() else None
            verdict = _check(_entry(gpu, name), functools.partial(step.fault, device), apart)
    if verdict.startswith(torch.OutOfMemoryError.__name__):  # no room for inputs of that size, so the probe decides
        verdict = PASSED if passes(gpu, device, step.kind) else verdict
    if verdict == PASSED:
        proven.add((gpu, name))
    return verdict


def passes(gpu: Gpu, device: torch.device, kind: str) -> bool:
    """Whether `kind` passes its probe. That would break a graph capture, so during one it runs in another process."""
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
    failed = {kind: verdict for (on, kind), verdict in verdicts.items() if on == gpu and verdict != PASSED}
    return [f"{kind} {_UNBUILT if _UNBUILT in verdict else 'failed its check'}" for kind, verdict in failed.items()]


def run_check(gpu: Gpu, device: torch.device, kind: str, sandbox: Sandbox | None) -> str:
    """Run the probe of `kind` now, and keep its verdict on disk."""
    return _check(_entry(gpu, kind), functools.partial(probes.fault, kind, device), sandbox, _is_risky(kind))


def _check(entry: str, fault: Callable[[], str | None], sandbox: Sandbox | None, may_hang: bool = False) -> str:
    try:
        if sandbox is not None:
            verdict = sandbox.call(fault) or PASSED
        else:
            with ThreadPoolExecutor(1) as thread:  # free of the caller's autocast, dispatch modes and graph pools
                verdict = thread.submit(fault).result() or PASSED
    except Exception as error:
        verdict = str(error) if sandbox is not None else described(error)
        if not (isinstance(error, HungError) and may_hang):  # other kinds time out only on a busy machine
            return verdict
    cache.write(entry, verdict.encode())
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
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    paths += [Path(str(module.__file__)) for module in (reference, attention, decoder)]
    return cache.digest(*(path.read_bytes() for path in paths))
