"""The self-check, with faults put into the kernels' launches."""

import contextlib
import os
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

import tritonq
from tests.support import kernels, launches
from tritonq.backends import cache
from tritonq.backends.triton import launch, probes, sandbox, selfcheck
from tritonq.backends.triton.kernels.epilogue import Pointers
from tritonq.backends.triton.tiling import lookup, table
from tritonq.backends.triton.tiling.configs import PLAIN, MatmulConfig
from tritonq.benchmark import timing
from tritonq.cli import main
from tritonq.tuner import candidates
from tritonq.tuning_problems import problem_of


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selfcheck, "cache", cache)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    return tmp_path / "tritonq" / "checks"


@pytest.fixture
def unchecked(cuda, no_verdicts, monkeypatch):
    """A layer on a GPU that has no verdicts yet, an input, and the right output."""
    layer, x = tritonq.nn.Int8Linear.from_float(nn.Linear(64, 96, device=cuda)), torch.randn(3, 64, device=cuda)
    with torch.no_grad():
        with tritonq.use_backend("reference"):
            expected = layer(x)
        monkeypatch.setattr(probes, "fault", mock.Mock(wraps=probes.fault))
        lookup.reload()
        yield layer, x, expected
    lookup.reload()


def spoil(monkeypatch, *names):
    """These kernels get one value of their output wrong."""
    real = launch.launch

    def spoilt(kernel, grid, device, *args, **options):
        binary = real(kernel, grid, device, *args, **options)
        if kernel.fn.__name__.removesuffix("_kernel") in names:
            out = next((arg.out for arg in args if isinstance(arg, Pointers)), args[2])
            out.view(-1)[-1] += 64
        return binary

    monkeypatch.setattr(launch, "launch", spoilt)


def probed():
    return [call.args[0] for call in probes.fault.call_args_list]


def test_each_kind_is_checked_once_and_remembered_on_disk(unchecked):
    layer, x, expected = unchecked
    torch.testing.assert_close(layer(x), expected)
    first = probed()
    assert sorted(set(first) - {probes.DEPENDENT}) == [probes.REPLAY, "matmul decode", "quantize"]
    selfcheck.verdicts.clear()
    assert kernels(lambda: layer(x)) == ["quantize", "decode"]
    assert probed() == first


@pytest.mark.filterwarnings("ignore::tritonq.TritonqWarning")
@pytest.mark.parametrize(
    ("broken", "kind", "left"),
    [
        (["decode"], "matmul decode", ["quantize", "grouped"]),
        (["decode", "grouped"], "matmul plain", ["quantize"]),
        (["quantize"], "quantize", ["decode"]),
    ],
)
def test_a_wrong_kernel_gives_way_to_a_plainer_one(unchecked, monkeypatch, broken, kind, left):
    layer, x, expected = unchecked
    spoil(monkeypatch, *broken)
    with pytest.warns(tritonq.TritonqWarning, match=rf"'{kind}' failed its check on .*: \d+ of \d+ values are wrong"):
        torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(2 * x) - layer.bias, 2 * (expected - layer.bias))
    assert kernels(lambda: layer(x)) == left
    assert f"{kind} failed its check" in tritonq.report(layer).backend

    selfcheck.verdicts.clear(), probes.fault.reset_mock(), lookup.reload()  # as in a later process
    with pytest.warns(tritonq.TritonqWarning, match=kind):
        layer(x)
    assert probed() == []


@pytest.mark.parametrize("change", ["cut short", "overwritten", "torch", "triton"])
def test_a_verdict_that_is_damaged_or_out_of_date_is_checked_again(no_verdicts, monkeypatch, change):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(probes, "fault", mock.Mock(return_value=None))

    def passes_in_a_later_process():
        selfcheck.verdicts.clear()
        return selfcheck.passes(launch.INTERPRETER, torch.device("cpu"), "quantize"), probes.fault.call_count

    assert [passes_in_a_later_process() for _ in range(2)] == [(True, 1)] * 2
    (stored,) = no_verdicts.iterdir()
    if change in ("torch", "triton"):
        monkeypatch.setattr(f"{change}.__version__", "99.0")
    else:
        stored.write_bytes(stored.read_bytes()[:4] if change == "cut short" else b"passed")
    assert [passes_in_a_later_process() for _ in range(2)] == [(True, 2)] * 2


def test_an_error_counts_for_this_process_only(unchecked):
    layer, x, expected = unchecked
    with mock.patch.object(probes, "fault", side_effect=OSError("no space left")):
        with pytest.warns(tritonq.TritonqWarning, match="OSError: no space left"):
            torch.testing.assert_close(layer(x), expected)
    selfcheck.verdicts.clear()
    assert kernels(lambda: layer(x)) == ["quantize", "decode"]


@pytest.mark.parametrize(("kind", "is_kept"), [("quantize", False), ("matmul persistent", True)])
def test_only_a_risky_variants_timeout_is_remembered(no_verdicts, kind, is_kept):
    box = mock.Mock(**{"call.side_effect": sandbox.HungError("it did not finish")})
    assert selfcheck.run_check(launch.INTERPRETER, torch.device("cpu"), kind, box) == "it did not finish"
    assert no_verdicts.exists() == is_kept


def test_a_wrong_kernel_never_gets_into_a_graph(unchecked, monkeypatch):
    layer, x, expected = unchecked
    spoil(monkeypatch, "decode")
    monkeypatch.setattr(
        sandbox.Sandbox, "call", lambda box, probe, kind, device: "wrong" if kind == "matmul decode" else None
    )
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        with pytest.warns(tritonq.TritonqWarning, match="'matmul decode' failed its check"):
            torch.testing.assert_close(layer(x), expected)
    assert probed() == []


def test_a_risky_variant_is_checked_in_another_process(unchecked):
    layer, x, expected = unchecked
    key = problem_of(layer).linear_key(launch.gpu_of(x.device), 3)
    table.merge(lookup.user_table(), [table.Entry(key, MatmulConfig("quantizing", 16, 64, 64, 4, 3), 1, 1)])
    lookup.reload()
    with mock.patch.object(sandbox.Sandbox, "call", side_effect=sandbox.HungError("it did not finish")) as call:
        with pytest.warns(tritonq.TritonqWarning, match="'matmul quantizing' failed .* did not finish"):
            torch.testing.assert_close(layer(x), expected)
    assert call.call_args.args[1] == "matmul quantizing"
    assert "matmul quantizing" not in probed()


def test_the_tuner_tries_a_risky_candidate_in_another_process_first(cuda, monkeypatch):
    layer, risky = tritonq.convert(nn.Linear(64, 64, device=cuda)), MatmulConfig("quantizing", 16, 64, 64, 4, 3)
    monkeypatch.setattr(candidates, "first_round", lambda gpu, key, _: [risky] * (key.op == "linear"))
    monkeypatch.setattr(candidates, "neighbours", lambda *_: [])
    monkeypatch.setattr(
        timing, "measure", lambda rivals, *_: {name: timing.Timing(*[2 - (name == risky)] * 3) for name in rivals}
    )
    with mock.patch.object(sandbox.Sandbox, "call", autospec=True, side_effect=sandbox.Sandbox.call) as call:
        assert "quantizing" in tritonq.autotune(layer, rows=[1]).config.iloc[-1]
    assert call.call_args.args[-1] == risky

    monkeypatch.setattr(selfcheck, "verdicts", dict(selfcheck.verdicts))
    with mock.patch.object(sandbox.Sandbox, "call", side_effect=sandbox.HungError("it did not finish")):
        with pytest.warns(tritonq.TritonqWarning, match="did not finish"):
            assert "quantizing" not in tritonq.autotune(layer, rows=[1], retune=True).config.iloc[-1]
    assert len(launches(lambda: layer(torch.randn(1, 64, device=cuda)))) == 2


def test_the_sandbox_outlives_an_error_a_crash_and_a_hang(monkeypatch, tmp_path):
    (tmp_path / "tempfile.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.setattr(sys, "path", [os.path.realpath(folder) for folder in sys.path])
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(sandbox.Sandbox()) as box:
        first = box.call(os.getpid)
        assert box.call(os.getpid) == first != os.getpid()
        with pytest.raises(tritonq.TritonqError, match="ValueError: invalid literal"):
            box.call(int, "x")
        with pytest.raises(tritonq.TritonqError, match="crashed"):
            box.call(os._exit, 1)
        last = box.call(os.getpid)
        monkeypatch.setattr(sandbox, "SECONDS", 0.2)
        with pytest.raises(sandbox.HungError):
            box.call(time.sleep, 60)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_doctor_names_the_kernel_that_is_wrong(no_verdicts, monkeypatch, capsys):
    monkeypatch.setattr(probes, "kinds", lambda gpu: ["sums", probes.kind_of("conv", PLAIN)])
    spoil(monkeypatch, "conv")
    assert main(["doctor", "--device", "cpu", "--backend", "triton"]) == 1
    assert [line.split()[:5] for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["sums", "passed"],
        ["conv", "plain", "1", "of", "7920"],
    ]
