import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import tritonq
from tests.support import run_python
from tritonq.backends.triton import launch
from tritonq.nn import Int8Linear


def test_the_launch_happens_on_the_tensors_device(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", switch)
    kernel = mock.MagicMock()
    kernel.__getitem__.return_value = lambda: seen.append(current[-1])
    for index in (1, 0):
        launch.launch(kernel, (1,), torch.device("cuda", index))
    assert (seen, current) == ([1, 0], [0])


def test_a_layer_on_a_second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer, x = Int8Linear.from_float(nn.Linear(64, 64)), torch.randn(5, 64)
    expected = layer.to(cuda)(x.to(cuda)).cpu()
    assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).cpu(), expected)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("m", [1, 200])
@torch.no_grad()
def test_graph_capture_on_a_side_stream(cuda, m):
    """A launch on any other stream would be missing from the graph, and a synchronisation would break the capture."""
    layer, x = Int8Linear.from_float(nn.Linear(256, 256, device=cuda)), torch.randn(m, 256, device=cuda)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(out, layer(x))


def test_threads_can_share_the_interpreter():
    layer, inputs = Int8Linear.from_float(nn.Linear(64, 300)), torch.randn(8, 3, 64)

    def call(x):
        with tritonq.use_backend("triton"), torch.no_grad():
            return layer(x)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, list(pool.map(call, inputs)), map(call, inputs)))


def test_tritons_own_interpreter_switch_works_too():
    script = """
        import torch, tritonq
        layer, x = tritonq.convert(torch.nn.Linear(64, 200)), torch.randn(70, 64)
        with tritonq.use_backend("reference"):
            expected = layer(x)
        torch.testing.assert_close(layer(x), expected)
        print(tritonq.report(layer).backend)
    """
    assert "triton (interpreted" in run_python(script, TRITON_INTERPRET="1", TRITONQ_BACKEND="triton")
