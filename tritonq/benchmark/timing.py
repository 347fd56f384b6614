"""The timer of single calls, for the benchmarks and the tuner."""

import functools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from tritonq.core.config import cdiv

Name = TypeVar("Name", bound=Hashable)
Call = Callable[[], object]

#: Calls in one sample, at the least, so that the cost of starting a graph is spread thin.
_MIN_CALLS = 8
_MAX_COPIES = 256


class Timing(NamedTuple):
    """Microseconds per call."""

    median_us: float
    p10_us: float
    p90_us: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        return Timing(*np.quantile(samples, [0.5, 0.1, 0.9]).tolist())


def cold_copies(nbytes: int, device: torch.device) -> int:
    """How many copies of a weight to take in turn, so that each has left the L2 cache before it is read again.

    That is how a model meets its weights, and unlike a flush it puts nothing between the launches of a graph.
    """
    if device.type != "cuda":
        return 1
    return min(cdiv(2 * torch.cuda.get_device_properties(device).L2_cache_size, nbytes) + 1, _MAX_COPIES)


def measure(
    rivals: Mapping[Name, Sequence[Call]], device: torch.device, graphed: bool = False, rounds: int = 15
) -> dict[Name, Timing]:
    """Time each rival's calls. The rivals take turns, so that heat and clock drift fall on all of them alike.

    Eager times are by the wall clock and include the host's share. Graphed times are by GPU events around a replay.
    """
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if graphed:
            pool, stream = torch.cuda.graph_pool_handle(), _side_stream(device)
            samplers = {name: _graphed(calls, pool, stream) for name, calls in rivals.items()}
        else:
            samplers = {name: _eager(calls, device) for name, calls in rivals.items()}
        samples = [[sample() for sample in samplers.values()] for _ in range(rounds + 1)][1:]  # the first warms up
        if graphed:  # nothing else can use a dead pool's memory, and the next capture cannot free it
            samplers.clear()
            torch.cuda.empty_cache()
    return dict(zip(rivals, map(Timing.of, zip(*samples, strict=True)), strict=True))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for each device, since every stream keeps a cuBLAS workspace and cached memory."""
    return torch.cuda.Stream(device)


def _eager(calls: Sequence[Call], device: torch.device) -> Callable[[], float]:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def sample() -> float:
        wait()
        start = time.perf_counter()
        for call in calls:
            call()
        wait()
        return 1e6 * (time.perf_counter() - start) / len(calls)

    return sample


def _graphed(calls: Sequence[Call], pool: object, stream: torch.cuda.Stream) -> Callable[[], float]:
    calls = [*calls] * cdiv(_MIN_CALLS, len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # compiles, and lets cuBLAS set up its workspace for this stream
        torch.cuda.synchronize()
        graph.capture_begin(pool=pool)  # type: ignore[arg-type]
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        graph.replay()  # keeps the GPU busy while the host enqueues the replay that counts
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / len(calls)

    return sample
