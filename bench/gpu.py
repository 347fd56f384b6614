"""The one command for a GPU machine: check, time, tune, time again and test. It needs no network and no install.

Each step is a process with a share of the time, so a fault or a hang in one loses nothing of the others. The results go
to a folder named after the GPU, and after each step into one archive. A second run skips what has passed.
"""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from bench import results, targets
from tritonq.backends import cache
from tritonq.cli.arguments import placement
from tritonq.core.config import dtype_name

_ROOT = Path(__file__).parent.parent
_REHEARSALS = _ROOT / "build" / "rehearsal"  # apart from the results that are published
_GRACE_SECONDS = 5  # between the interrupt and the kill
_LEAST_SECONDS = 20  # with less, a step would do nothing but start

_PASSED, _UNFINISHED = "passed", "unfinished"


class _Step(NamedTuple):
    command: str
    share: int  # of the time; what a step leaves goes to those after it
    options: str = ""
    rehearsal: str = ""  # the options on the CPU
    slack: int | None = None  # if it takes --seconds: what it needs to start, and to finish the work that it is on
    overrun: float = 1  # it may take this many times its share, at the cost of the steps after it
    tuned: bool = False  # whether it gets the run's tuning table


_LLAMA = _Step("bench.llama", 60, "--no-peers", "--no-peers --model tiny --prefill 16 --context 8 --batches 2")
_LINEAR = _Step("bench.linear", 45, "--no-peers --models llama-3-8b", "--no-peers --models tiny --rows 1 70", slack=15)
_TINY_CHECK = "--model tiny --rows 3 70 --convolutions tiny --repeats 1 --long-repeats 1"

#: What matters most comes first.
_STEPS = {
    "check": _Step("bench.check", 100, "", _TINY_CHECK, overrun=2),
    "llama": _LLAMA._replace(overrun=2),
    "linear": _LINEAR._replace(overrun=2),
    "conv": _Step("bench.conv", 35, "", "--models tiny", slack=15, overrun=2),
    "tune": _Step("bench.tune", 170, "", "--model tiny --rows 1", slack=30, tuned=True),
    "linear-tuned": _LINEAR._replace(tuned=True),
    "llama-tuned": _LLAMA._replace(tuned=True),
    "tests": _Step("pytest", 55, "", "tests/backends/triton/test_sums.py", slack=20),
    "host": _Step("bench.host", 30, tuned=True),
    "blocks": _Step("bench.blocks", 60, tuned=True),
    "generation": _Step("bench.generation", 400, "", "--model tiny --prefill 16 --tokens 8 4 --batches 2", tuned=True),
}
_USUAL = ["check", "llama", "linear", "conv", "tune", "linear-tuned", "llama-tuned", "tests"]


def step(name: str, arguments: list[str], seconds: float, log: Path, **environment: str) -> str:
    """Run `python -m arguments`, print the end of its output, and say how it went."""
    with log.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=_ROOT,
            env=os.environ | {"TRITONQ_PRECOMPILE": "0"} | environment,  # a step uses few lengths
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = {0: _PASSED, results.UNFINISHED: _UNFINISHED}.get(process.wait(seconds), "FAILED")
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # pytest then reports what it has run
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # its children too, which may hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    print(log.read_text(errors="replace")[-2000:], f"== {name}: {outcome}; see {log}", flush=True)
    return outcome


class _Run(NamedTuple):
    folder: Path
    device: torch.device
    setting: list[str]  # the options that every benchmark takes
    done: Path  # it lists the steps and the tests that have passed

    def take(self, name: str, seconds: float) -> dict[str, str]:
        """The outcome of each process of that step. `tritonq doctor` times nothing, so it runs beside the check."""
        entry = _STEPS[name]
        command = [entry.command, *(self._pytest_options() if name == "tests" else self.setting)]
        command += (entry.options if self.device.type == "cuda" else entry.rehearsal).split()
        command += [] if entry.slack is None else [f"--seconds={seconds - entry.slack}"]
        table = str(self.folder / ("tuning.json" if entry.tuned else "no-tuning.json"))

        def run(name: str, command: list[str]) -> str:
            return step(name, command, seconds, self.folder / f"{name}.log", TRITONQ_TUNING_TABLE=table)

        if name != "check":
            return {name: run(name, command)}
        with ThreadPoolExecutor(1) as pool:
            doctor = pool.submit(run, "doctor", ["tritonq", "doctor", "--device", str(self.device)])
            return {name: run(name, command), "doctor": doctor.result()}

    def _pytest_options(self) -> list[str]:
        options = ["-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        if importlib.util.find_spec("xdist"):  # most of the time goes to compiling
            options += ["-n", str(min(os.cpu_count() or 1, 12) if self.device.type == "cuda" else 1)]
        return [*options, "-p", "tests.resume", f"--done={self.done}"]


def _code() -> str:
    """A digest of the code and its compilers. What has passed says nothing about other code."""
    paths = sorted(path for part in ("tritonq", "bench", "tests") for path in (_ROOT / part).rglob("*.py"))
    return cache.digest(str(torch.__version__), triton.__version__, *(path.read_bytes() for path in paths))[:10]


def _compiled() -> int:
    """The number of kernels in Triton's cache."""
    return sum(1 for _ in Path(triton.knobs.cache.dir).glob("*/*.cubin"))


def _pack(folder: Path, archive: Path) -> None:
    draft = Path(f"{archive}.tmp")  # a run that is killed leaves the last archive whole
    with tarfile.open(draft, "w:gz") as file:
        file.add(folder, folder.name, filter=lambda member: None if member.name.endswith(".lock") else member)
    draft.replace(archive)


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = results.parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, at tiny sizes")
    parser.add_argument("--steps", nargs="+", choices=_STEPS, help="run these, even if they have passed before")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all steps together (default: 570)")
    parser.add_argument("--archive", type=Path, help="default: the folder of results, with .tar.gz after its name")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here; --rehearse runs the steps on the CPU")
    args.device = "cpu" if args.rehearse else args.device
    device, dtype = placement(args)
    out = _REHEARSALS if args.rehearse and args.out == results.RESULTS else args.out
    folder = results.folder(out.resolve(), device)
    archive = (args.archive or Path(f"{folder}.tar.gz")).resolve()
    if folder in archive.parents or archive.is_dir() or not archive.parent.is_dir():
        parser.error(f"--archive must name a file in a folder that exists, outside {folder}")
    setting = ["--device", str(device), "--out", str(folder.parent), "--commit", args.commit]
    setting += ["--dtype", dtype_name(dtype)] if args.dtype else []
    run = _Run(folder, device, setting, folder / f"done-{dtype_name(dtype)}-{_code()}.txt")
    run.done.touch()

    done = set(run.done.read_text().splitlines())
    names = [name for name in _STEPS if name in (args.steps or set(_USUAL) - done)]
    outcomes: dict[str, str] = {}
    report = [f"{len(names)} steps to run, on {args.commit}"]
    for at, name in enumerate(names):
        entry, began, compiled = _STEPS[name], time.monotonic(), _compiled()
        left = start + args.seconds - began - _GRACE_SECONDS
        seconds = min(left, left * entry.overrun * entry.share / sum(_STEPS[later].share for later in names[at:]))
        new = run.take(name, seconds) if seconds >= _LEAST_SECONDS else {name: _UNFINISHED}
        table_will_grow = entry.tuned and "tune" not in (name, *done)
        if set(new.values()) == {_PASSED} and not table_will_grow:
            done.add(name)
            with run.done.open("a") as file:
                print(name, file=file)
        outcomes |= new
        taken = f"{time.monotonic() - began:.0f} of {max(seconds, 0):.0f} s, {_compiled() - compiled} kernels compiled"
        report.append(f"{', '.join(f'{part} {outcome}' for part, outcome in new.items())}: {taken}")
        with (folder / "steps.txt").open("a") as file:
            print(args.commit, report[-1], file=file)
        _pack(folder, archive)

    measured = targets.table(folder).to_string(float_format="{:.2f}".format, na_rep="not measured")
    (folder / "targets.txt").write_text(measured + "\n")
    _pack(folder, archive)
    print(*report, measured, f"The results are in {folder}, and in {archive}", sep="\n")
    if set(outcomes.values()) - {_PASSED}:
        print("Run it again to go on with the steps that have not passed.")
    return int(not set(outcomes.values()) <= {_PASSED, _UNFINISHED})


if __name__ == "__main__":
    sys.exit(main())
