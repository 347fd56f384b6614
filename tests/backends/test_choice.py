from unittest import mock

import pytest
import torch
from torch import nn

import tritonq
from tests.support import run_python
from tritonq import backends

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def test_the_choice_nests_and_overrides_the_environment(monkeypatch):
    assert backends.select(CPU).name == "cpu"
    monkeypatch.setenv("TRITONQ_BACKEND", "reference")
    with tritonq.use_backend("triton"):
        with tritonq.use_backend("cpu"):
            assert backends.select(CPU).name == "cpu"
        assert backends.select(CPU).name == "triton"
    assert backends.select(CPU).name == "reference"


def test_an_unknown_name_raises_before_the_model_changes(monkeypatch):
    with pytest.raises(ValueError, match="unknown back end 'cuda'"), tritonq.use_backend("cuda"):
        pass
    monkeypatch.setenv("TRITONQ_BACKEND", "fast")
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="unknown TRITONQ_BACKEND 'fast'"):
        tritonq.convert(model)
    assert type(model[0]) is nn.Linear


def test_a_triton_that_cannot_write_its_cache_falls_back_and_names_the_remedy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    driver = mock.Mock(**{"active.get_current_target.side_effect": OSError("Read-only file system")})
    monkeypatch.setattr("triton.runtime.driver", driver)
    with pytest.warns(tritonq.TritonqWarning, match="Read-only file system.*TRITON_CACHE_DIR"):
        assert backends.select(CUDA).name == "reference"


def test_sm_75_falls_back_and_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.warns(tritonq.TritonqWarning, match="sm_75"):
        chosen = backends.select(CUDA)
    assert str(chosen).startswith("reference (plain PyTorch, because the GPU is sm_75")
    with tritonq.use_backend("triton"), pytest.raises(RuntimeError, match="sm_75"):
        backends.select(CUDA)


def test_the_fallback_runs_on_a_real_gpu(cuda, monkeypatch):
    layer, x = tritonq.convert(nn.Linear(2000, 40, device=cuda)), torch.randn(3, 2000, device=cuda)
    expected = layer(x)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    token = backends.choice._requested.set(None)
    with pytest.warns(tritonq.TritonqWarning, match="sm_75"):
        torch.testing.assert_close(layer(x), expected)
    assert "sm_75" in tritonq.report(layer).backend
    backends.choice._requested.reset(token)


def test_the_cpu_back_end_refuses_other_devices():
    with tritonq.use_backend("cpu"), pytest.raises(tritonq.TritonqError, match="cannot run tensors on cuda:0"):
        backends.select(CUDA)


def test_without_triton():
    script = """
        import sys
        sys.modules["triton"] = None
        import torch, tritonq
        layer, x = torch.nn.Linear(64, 8), torch.randn(3, 64)
        expected = layer(x)
        torch.testing.assert_close(tritonq.convert(layer)(x), expected, rtol=0, atol=0.03)
        print(tritonq.report(layer))
        torch.cuda.get_device_capability = lambda device: (9, 0)
        print(tritonq.backends.choice.select(torch.device("cuda", 0)))
    """
    printed = run_python(script)
    assert "back end: cpu" in printed
    assert "reference (plain PyTorch, because Triton cannot be imported" in printed


def test_import_touches_no_gpu_and_nothing_heavy():
    script = """
        import sys, torch
        before = set(sys.modules)
        import tritonq
        print(sorted({"triton", "transformers", "pandas"} & set(sys.modules) - before), torch.cuda.is_initialized())
    """
    assert run_python(script).strip() == "[] False"
