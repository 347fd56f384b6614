"""`autotune`: search now, and remember on disk."""

import contextlib
import math
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm.auto import tqdm

from tritonq import backends
from tritonq.backends.triton.sandbox import Sandbox
from tritonq.backends.triton.tiling import keys, lookup, rules, table
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.backends.triton.tiling.table import Entry
from tritonq.core.errors import BackendError, InputError, TritonqWarning
from tritonq.nn.layer import int8_layers
from tritonq.ops.checks import check_module
from tritonq.tuner.search import search
from tritonq.tuner.survey import problems_of
from tritonq.tuning_problems import ConvProblem, Problem

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["op", "dtypes", "epilogue", "n", "k", "m", "status", "default_us", "best_us", "gain", "vs_float", "config"]


def autotune(
    model: nn.Module,
    *,
    rows: Iterable[int] | None = None,
    budget: float | None = None,
    retune: bool = False,
    example_inputs: Any = None,
) -> "pd.DataFrame":
    """Find the fastest launch configurations for the int8 layers of `model`, on the GPUs that they are on.

    Each result goes into the user's table as soon as it is known, and is used from then on by this process and later
    ones. So a search that is interrupted or runs out of time resumes where it stopped.

    Args:
        rows: the numbers of tokens per call (batch times length) to tune for. Default: 1 to 8192.
        budget: seconds after which no new search starts.
        retune: search again where a table has a result already.
        example_inputs: one input of the model, in place of `rows`: each layer is tuned for what it gets from that.

    Returns:
        A row for each op, shape and bucket of M. `status` is "tuned", "known" or "skipped"; `gain` is the default's
        time over the best; `vs_float` is the float layer's time over the whole int8 layer's.
    """
    check_module("autotune", model)
    if rows is not None and example_inputs is not None:
        raise InputError("pass `rows` or `example_inputs`, not both")
    _check(rows if isinstance(rows, Sequence) else None, budget)
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer to tune; call tritonq.convert on it first")
    return tune(problems_of(model, example_inputs), rows, budget, retune)


def tune(
    problems: Sequence[tuple[Problem, int | None]],
    rows: Iterable[int] | None = None,
    budget: float | None = None,
    retune: bool = False,
    exhaustive: bool = False,
) -> "pd.DataFrame":
    """A problem that comes with a number of rows is tuned for that alone."""
    import pandas as pd

    lengths = _check(rows, budget)
    deadline = time.monotonic() + (math.inf if budget is None else budget)
    gpus = {problem: gpu_for(problem.layer.device) for problem, _ in problems}
    found: dict[Key, Problem] = {}
    for problem, known in dict.fromkeys(problems):
        usual = keys.BUCKETS["conv"] if rows is None and isinstance(problem, ConvProblem) else lengths
        for m in usual if known is None else [known]:
            found |= dict.fromkeys(problem.launches(gpus[problem], m), problem)
    # Quantize goes first, so that the comparison with float has it tuned. Small M, which decoding uses, goes early.
    # A layer in one launch is raced against its two launches once those are tuned.
    jobs = dict(sorted(found.items(), key=lambda job: (job[0].op != "quantize", job[0].m, job[0].op == "linear")))
    path = lookup.user_table()
    lookup.reload()  # another process may have tuned some of these
    if retune or not all(lookup.find(gpus[problem], key) for key, problem in jobs.items()):
        table.merge(path, [])  # a table that cannot be written fails now, not after a search

    results = []
    with contextlib.closing(Sandbox()) as sandbox:
        for key, problem in tqdm(jobs.items(), desc="Tuning", unit="shape"):
            entry, status = lookup.find(gpus[problem], key), "known"
            if entry is None or retune:
                status = "tuned" if time.monotonic() < deadline else "skipped"
            if status == "tuned":
                entry = _search(gpus[problem], key, problem, exhaustive, sandbox)
                table.merge(path, [entry])
                lookup.reload()
            results.append(key._asdict() | {"status": status} | _figures(entry))
    frame = pd.DataFrame(results, columns=_COLUMNS)
    if skipped := (frame.status == "skipped").sum():
        message = f"the budget of {budget:g} s ran out with {skipped} of {len(frame)} searches left; run it again"
        warnings.warn(message, TritonqWarning, stacklevel=3)
    return frame


def _check(rows: Iterable[int] | None, budget: float | None) -> list[int]:
    """Returns the rows, sorted."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        raise BackendError("autotune cannot run while a model is traced; call it before")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise BackendError("autotune cannot run during CUDA graph capture; call it before")
    if budget is not None and not (isinstance(budget, int | float) and budget > 0):
        raise InputError(f"budget must be a positive number of seconds, not {budget!r}")
    lengths = list(keys.BUCKETS["matmul"] if rows is None else rows if isinstance(rows, Iterable) else [rows])
    if not lengths or not all(isinstance(m, int) and m > 0 for m in lengths):
        raise InputError(f"rows must be positive whole numbers, not {rows!r}")
    return sorted(lengths)


def gpu_for(device: torch.device) -> Gpu:
    chosen = backends.select(device)
    if chosen.gpu is None:
        raise BackendError(f"only the Triton kernels are tuned, on a GPU, and layers on {device} run on {chosen}")
    return chosen.gpu


def _search(gpu: Gpu, key: Key, problem: Problem, exhaustive: bool, sandbox: Sandbox) -> Entry:
    from tritonq.tuner.race import Race  # imports Triton

    with torch.no_grad(), torch.autocast(problem.layer.device.type, enabled=False):
        race = Race(problem, key, sandbox)
        if key.op == "quantize":
            return search(gpu, key, rules.quantize_config(gpu, key.m, problem.layer.width), race, exhaustive)
        entry = search(gpu, key, problem.by_rule(gpu, key), race, exhaustive)
        if key.op == "linear":
            return entry
        assert isinstance(entry.config, MatmulConfig)
        layer_us, float_us = race.trial.against_float(entry.config)
        return entry._replace(layer_us=layer_us, float_us=float_us)


def _figures(entry: Entry | None) -> dict[str, Any]:
    if entry is None:
        return {}
    return {
        "default_us": entry.default_us,
        "best_us": entry.best_us,
        "gain": entry.default_us / entry.best_us,
        "vs_float": entry.float_us / entry.layer_us if entry.float_us and entry.layer_us else math.nan,
        "config": " ".join(f"{name}={value}" for name, value in entry.config._asdict().items()),
    }
