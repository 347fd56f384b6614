"""The one command for a GPU machine: the GPU tests, then benchmarks. It needs no network and no install.

Each step is a process with a time limit, so a fault in one costs only its own share of the 8 minutes.
"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import results
from tritonq.cli.arguments import placement
from tritonq.core.config import dtype_name

_TOTAL_SECONDS = 460
_TEST_SECONDS = 220
_SLACK_SECONDS = 40  # for the benchmark to start, and to finish the shape that it is on

#: The options of each benchmark on a GPU, and in a rehearsal.
_STEPS: dict[str, tuple[list[str], list[str]]] = {
    "linear": (["--models", "llama-3-8b"], ["--models", "tiny", "--rows", "1", "70"]),
    "conv": ([], ["--models", "tiny"]),
    "host": ([], []),
    "blocks": ([], []),
    "generation": ([], ["--model", "tiny", "--prefill", "16", "--tokens", "8", "4", "--batches", "2"]),
}


def step(name: str, arguments: list[str], seconds: float, log: Path) -> str:
    """Run `python -m arguments`, print the end of its output, and say how it went."""
    start = time.monotonic()
    with log.open("w") as file:
        command = [sys.executable, "-u", "-m", *arguments]
        root = Path(__file__).parent.parent
        process = subprocess.Popen(command, cwd=root, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    print(log.read_text()[-5000:], f"== {name}: {outcome} in {time.monotonic() - start:.0f} s; see {log}", flush=True)
    return outcome


def _step_name(name: str) -> str:
    return {"layers": "linear", "convolutions": "conv"}.get(name, name)


def main(argv: Sequence[str] | None = None) -> int:
    deadline = time.monotonic() + _TOTAL_SECONDS
    parser = results.parser(__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, at tiny sizes")
    parser.add_argument("--steps", nargs="+", type=_step_name, choices=("tests", *_STEPS), default=["tests", "linear"])
    args = parser.parse_args(argv)
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here; --rehearse runs the steps on the CPU")
    args.device = "cpu" if args.rehearse else args.device
    device, dtype = placement(args)
    logs = results.folder(args.out, device)

    tests = ["pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    if args.rehearse:
        tests += ["tests/backends/triton/test_matmul.py", "-k", "accumulators"]
    if importlib.util.find_spec("xdist"):  # most of the time goes to compiling
        tests += ["-n", "1" if args.rehearse else str(min(os.cpu_count() or 1, 12))]
    outcomes = [step("tests", tests, _TEST_SECONDS, logs / "tests.log")] if "tests" in args.steps else []

    setting = ["--device", str(device), "--out", str(args.out.resolve()), "--commit", args.commit]
    setting += ["--dtype", dtype_name(dtype)] if args.dtype else []
    for name in (name for name in args.steps if name != "tests"):
        left = deadline - time.monotonic()
        own = _STEPS[name][args.rehearse] + ["--seconds", str(left - _SLACK_SECONDS)] * (name == "linear")
        outcomes.append(step(name, [f"bench.{name}", *setting, *own], left, logs / f"{name}.log"))
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
