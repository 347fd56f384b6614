"""How the time and memory of converting, saving and loading a Llama grow when one of its sizes grows tenfold."""

import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import tritonq
from bench import results
from bench.conversion import resident
from tritonq.calibration.heap import trim
from tritonq.cli.loading import random_model

_USUAL = {"depth": 4, "width": 256, "vocabulary": 8000, "tokens": 1024}
_LENGTH = 512
_CPU = torch.device("cpu")

#: The process may hold this many times the float model and one batch's logits, and this many bytes more.
_ROOM = 1.5, 300 << 20


def _llama(depth: int, width: int, vocabulary: int) -> Any:
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": 2 * width, "vocab_size": vocabulary}
    return random_model(transformers.LlamaConfig(**sizes, num_attention_heads=width // 64), _CPU, torch.float32)


def _cost(work: Callable[[], object]) -> dict[str, float]:
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start = resident("VmRSS"), time.process_time()
    work()
    return {"seconds": time.process_time() - start, "extra_mb": (resident("VmHWM") - before) / 1e6}


def _steps(depth: int, width: int, vocabulary: int, tokens: int) -> dict[str, dict[str, float]]:
    data = torch.randint(vocabulary, (tokens // _LENGTH, 1, _LENGTH)).unbind()
    recipes: dict[str, Any] = {"static": {"calibration": data, "activations": "static"}}
    recipes |= {"calibrated": {"calibration": data}, "no data": {}}
    costs = {}
    model: Any = None
    for name, options in recipes.items():
        del model
        model = _llama(depth, width, vocabulary)
        costs[name] = _cost(functools.partial(tritonq.convert, model, **options))
    with tempfile.TemporaryDirectory() as folder:
        costs["save"] = _cost(functools.partial(tritonq.save, model, folder))
        costs["load"] = _cost(functools.partial(tritonq.load, folder))
    return costs


def measure(sizes: dict[str, int]) -> dict[str, dict[str, float]]:
    """In a process of its own, under the limit that `ulimit -d` sets."""
    torch.set_num_threads(1)
    _steps(1, 64, 64, _LENGTH)  # imports, and the libraries' own buffers
    floats = 10 * sizes["depth"] * sizes["width"] ** 2 + (2 * sizes["width"] + _LENGTH) * sizes["vocabulary"]
    limit = int(resident("VmData") + _ROOM[0] * 4 * floats + _ROOM[1])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    return _steps(**sizes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_USUAL, default=list(_USUAL), help="the ones to grow")
    args = parser.parse_args(argv)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # the limit would count the holes in glibc's heap too
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        usual = pool.submit(measure, _USUAL).result()
        costs = {"usual": usual} | {
            f"10x {size}": pool.submit(measure, _USUAL | {size: 10 * _USUAL[size]}).result() for size in args.sizes
        }
    rows = [{"model": model, "step": step, **cost} for model, steps in costs.items() for step, cost in steps.items()]
    frame = results.save("scaling", rows, args, _CPU, torch.float32)
    print(frame.pivot_table(["seconds", "extra_mb"], "model", "step").round(2).to_string())
    return 0


if __name__ == "__main__":
    sys.exit(main())
