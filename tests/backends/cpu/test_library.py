import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tritonq
from tests.support import run_python, sqnr
from tritonq import backends
from tritonq.backends.cpu import backend, library
from tritonq.cli import main

CPU = torch.device("cpu")


@pytest.fixture
def no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)


@pytest.mark.parametrize("fault", ["no compiler", "wrong sums"])
def test_kernels_that_cannot_be_used_give_way_and_everything_says_why(no_cache, monkeypatch, capsys, fault):
    if fault == "no compiler":
        cause = "no licence"
        monkeypatch.setattr(library, "compiler", lambda features: [sys.executable, "-c", f"exit({cause!r})"])
    else:
        cause = "get a test product wrong"
        monkeypatch.setattr(library, "load", lambda name: None)
        monkeypatch.setattr(
            backend, "_our_product", lambda kernels, x, weight: (x.int() @ weight.int().T).clamp(max=2**20)
        )
    layer, x = nn.Linear(64, 8), torch.randn(3, 64)
    expected = layer(x)
    with pytest.warns(tritonq.TritonqWarning, match=cause):
        tritonq.convert(layer)
    assert sqnr(layer(x), expected) > 35
    assert cause in tritonq.report(layer).backend
    assert main(["doctor", "--json", "--device", "cpu"]) == 0
    assert cause in json.loads(capsys.readouterr().out)["backend"]
    with tritonq.use_backend("cpu"), pytest.raises(tritonq.TritonqError, match=cause):
        layer(x)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("TRITONQ_CPU_ISA", "mmx")
    with pytest.raises(tritonq.TritonqError, match=r"'mmx'; this CPU can run .*portable"):
        backends.select(CPU)


@torch.no_grad()
def test_threads_share_a_layer():
    layer, inputs = tritonq.convert(nn.Linear(512, 512)), [torch.randn(rows, 512) for rows in (1, 3, 40, 200)]
    expected = [layer(x) for x in inputs]

    def work(number):
        torch.set_num_threads(2)
        with torch.no_grad():
            return all(torch.equal(layer(inputs[number]), expected[number]) for _ in range(50))

    threads = torch.get_num_threads()
    assert all(ThreadPoolExecutor(4).map(work, range(4)))
    torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_kernels_run_on_torchs_threads_and_in_a_forked_child():
    script = """
        import os, signal, torch, tritonq
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        layer, x = tritonq.convert(torch.nn.Linear(512, 512)), torch.randn(300, 512)
        count = lambda: len(os.listdir("/proc/self/task"))
        before, expected = count(), layer(x)
        assert count() == before
        torch.set_num_threads(3)
        before = count()
        assert torch.equal(layer(x), expected) and count() == before + 2
        x.exp()
        assert count() == before + 2, "torch has a second team"
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(not torch.equal(layer(x), expected)))
        assert os.waitpid(child, 0)[1] == 0
        assert torch.equal(layer(x), expected) and torch.get_num_threads() == 3
    """
    run_python(script)


@torch.no_grad()
def test_a_layer_reaches_native_code_in_a_handful_of_frames():
    layer, x, frames = tritonq.convert(nn.Linear(64, 8)), torch.randn(1, 64), []
    layer(x), layer(x)
    sys.setprofile(lambda frame, event, _: frames.append(frame.f_code.co_name) if event == "call" else None)
    try:
        layer.forward(x)
    finally:
        sys.setprofile(None)
    assert frames[-1] == "call"
    assert len(frames) <= 8, frames
