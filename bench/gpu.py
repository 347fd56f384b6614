"""The one command for a GPU machine: check, test, tune and time. It needs no network and no install.

Each step is a process with a share of the time, so a fault or a hang in one loses nothing of the others. The results go
to a folder named after the GPU, and the tuning table also to where the package ships it.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from bench import results
from tritonq.backends.triton.tiling import lookup
from tritonq.cli.arguments import placement
from tritonq.core.config import dtype_name

_GRACE_SECONDS = 5  # between the interrupt and the kill
_REHEARSALS = Path(__file__).parent.parent / "build" / "rehearsal"  # apart from the results that are published


class _Step(NamedTuple):
    share: int  # of the time; what a step leaves goes to those after it
    options: str = ""
    rehearsal: str = ""  # the options on the CPU
    slack: int | None = None  # if it takes --seconds: what it needs to start, and to finish the work that it is on


_STEPS = {
    "tests": _Step(130),
    "tune": _Step(170, "", "--model tiny --rows 1", slack=30),
    "linear": _Step(90, "--models llama-3-8b --peer-rows 1 4096", "--models tiny --rows 1 70", slack=25),
    "llama": _Step(120, "", "--model tiny --prefill 16 --context 8 --batches 2"),
    "conv": _Step(60, "", "--models tiny"),
    "host": _Step(30),
    "blocks": _Step(60),
    "generation": _Step(400, "", "--model tiny --prefill 16 --tokens 8 4 --batches 2"),
}
_USUAL = ["tests", "tune", "linear", "llama", "conv"]


def step(name: str, arguments: list[str], seconds: float, log: Path, **environment: str) -> str:
    """Run `python -m arguments`, print the end of its output, and say how it went."""
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=Path(__file__).parent.parent,
            env=os.environ | environment,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
            process.send_signal(signal.SIGINT)  # pytest then reports what it has run
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # its children too, which may hold the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    ending = f"== {name}: {outcome} in {time.monotonic() - start:.0f} s; see {log}"
    print(log.read_text(errors="replace")[-3000:], ending, flush=True)
    return outcome


def _checks(device: torch.device, seconds: float, folder: Path) -> dict[str, str]:
    """`tritonq doctor` and the tests. They time nothing, so they run side by side."""
    tests = ["pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    if device.type != "cuda":
        tests += ["tests/backends/triton/test_sums.py"]
    if importlib.util.find_spec("xdist"):  # most of the time goes to compiling
        tests += ["-n", str(min(os.cpu_count() or 1, 12) if device.type == "cuda" else 1)]
    commands = {"doctor": ["tritonq", "doctor", "--device", str(device)], "tests": tests}
    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(lambda name: step(name, commands[name], seconds, folder / f"{name}.log"), commands)
        return dict(zip(commands, outcomes, strict=True))


def main(argv: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = results.parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, at tiny sizes")
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_USUAL)
    parser.add_argument("--seconds", type=float, default=570, help="for all steps together (default: 570)")
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here; --rehearse runs the steps on the CPU")
    args.device = "cpu" if args.rehearse else args.device
    device, dtype = placement(args)
    out = _REHEARSALS if args.rehearse and args.out == results.RESULTS else args.out
    folder = results.folder(out.resolve(), device)
    table = folder / "tuning.json"
    setting = ["--device", str(device), "--out", str(folder.parent), "--commit", args.commit]
    setting += ["--dtype", dtype_name(dtype)] if args.dtype else []

    names = [name for name in _STEPS if name in args.steps]
    outcomes: dict[str, str] = {}
    for at, name in enumerate(names):
        own, left = _STEPS[name], start + args.seconds - time.monotonic() - _GRACE_SECONDS
        seconds = left * own.share / sum(_STEPS[later].share for later in names[at:])
        if name == "tests":
            outcomes |= _checks(device, seconds, folder)
            continue
        options = (own.rehearsal if args.rehearse else own.options).split()
        options += [] if own.slack is None else ["--seconds", str(seconds - own.slack)]
        command = [f"bench.{name}", *setting, *options]
        outcomes[name] = step(name, command, seconds, folder / f"{name}.log", TRITONQ_TUNING_TABLE=str(table))
        if name == "tune" and table.exists() and not args.rehearse:
            shutil.copy(table, lookup.SHIPPED / f"{folder.name}.json")
    Path(f"{table}.lock").unlink(missing_ok=True)
    print(", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()), f"\nThe results are in {folder}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
