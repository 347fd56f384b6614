"""Time a float model beside its int8 copy, in each dtype that is worth it."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import tritonq
from tritonq.benchmark import timing
from tritonq.core.config import dtype_name

#: By the rival's name and its dtype.
Calls = dict[tuple[str, str], Callable[[], Any]]

#: Where bf16 has no instructions, it can be ten times as slow. A float that trails by this factor is timed just once.
_HOPELESS = 3


def models(model: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[tuple[str, torch.dtype], Any]:
    """On a CPU they come in fp32 and in bf16. `model` becomes one of them."""
    dtypes = (torch.bfloat16, torch.float32) if device.type == "cpu" else (dtype,)
    sources = {"float": model.to(device, dtypes[-1]).eval()}
    sources["tritonq"] = tritonq.convert(copy.deepcopy(model), embeddings=True)
    return {
        (rival, kind): source if kind == dtypes[-1] else copy.deepcopy(source).to(kind)
        for rival, source in sources.items()
        for kind in reversed(dtypes)
    }


def named(runs: dict[tuple[str, torch.dtype], Any], prepare: Callable[[Any], Callable[[], Any]]) -> Calls:
    return {(rival, dtype_name(dtype)): prepare(model) for (rival, dtype), model in runs.items()}


def race(
    calls: Calls, describe: Callable[[str, Any, Any], dict[str, Any]], device: torch.device, rounds: int
) -> list[dict[str, Any]]:
    """A row for each call. `describe(rival, output, expected)` compares its output with that of the first call."""
    outputs, times = {}, {}
    for name, call in calls.items():
        start, outputs[name] = time.perf_counter(), call()
        times[name] = timing.Timing.of([1e6 * (time.perf_counter() - start)])
    expected = next(iter(outputs.values()))
    notes = {name: describe(name[0], output, expected) for name, output in outputs.items()}

    def best_float() -> float:
        return min(taken.median_us for (rival, _), taken in times.items() if rival == "float")

    kept = [name for name in calls if name[0] != "float" or times[name].median_us < _HOPELESS * best_float()]
    times |= timing.measure({name: [calls[name]] for name in kept}, device, rounds=rounds)
    return [
        {"rival": rival, "dtype": dtype, **taken._asdict(), "speedup": best_float() / taken.median_us}
        | notes[rival, dtype]
        for (rival, dtype), taken in times.items()
    ]
