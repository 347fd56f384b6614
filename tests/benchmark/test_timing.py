import contextlib
import itertools
import types
from unittest import mock

import torch

from tritonq.benchmark import timing

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def test_rivals_take_turns_and_the_warm_up_does_not_count(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def taking(name, seconds):
        def call():
            order.append(name)
            now[0] += next(seconds)

        return call

    rivals = {"a": [taking("a", iter([100, 1, 3, 2]))], "b": [taking("b", itertools.repeat(4))] * 2}
    times = timing.measure(rivals, CPU, rounds=3)
    assert "".join(order) == "abb" * 4
    assert times == {"a": (2e6, 1.2e6, 2.8e6), "b": (4e6, 4e6, 4e6)}


def test_the_graphed_path_against_a_mock_of_cuda():
    events, graph = [], mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    graph.capture_begin.side_effect = lambda pool: events.append("begin")
    graph.capture_end.side_effect = lambda: events.append("end")
    fakes = {name: mock.Mock() for name in ("graph_pool_handle", "synchronize")}
    fakes |= dict.fromkeys(("device", "stream"), contextlib.nullcontext)
    fakes |= {"CUDAGraph": lambda: graph, "Event": lambda enable_timing: mock.Mock(elapsed_time=lambda end: 0.09)}
    fakes["empty_cache"] = lambda: events.append("freed")
    with mock.patch.multiple(torch.cuda, **fakes), mock.patch.object(timing, "_side_stream"):
        times = timing.measure({"a": [lambda i=i: events.append(i) for i in range(3)]}, CUDA, graphed=True)
    assert events == [0, "begin", *[0, 1, 2] * 3, "end", "freed"]
    assert times["a"].median_us == 10


def test_cold_copies_outgrow_the_cache(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(L2_cache_size=50))
    assert [timing.cold_copies(size, CUDA) for size in (4, 60, 500)] == [26, 3, 2]


def test_the_graphed_path_on_a_gpu(cuda):
    counter = torch.zeros(1, device=cuda)
    times = timing.measure({"add": [lambda: counter.add_(1)]}, cuda, graphed=True, rounds=2)
    assert counter.item() == 1 + 8 * 2 * 3
    assert times["add"].median_us > 0
