"""The self-check, with faults put into the kernels' launches."""

import contextlib
import functools
import os
import re
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import transformers
import triton
from torch import nn

import tritonq
from tests import models
from tests.blocks.support import assert_same, both
from tests.support import IS_PRETEND, kernels, launches
from tritonq.backends import cache
from tritonq.backends.triton import interpreter, launch, precompile, probes, replay, sandbox, selfcheck
from tritonq.backends.triton.kernels.decode import decode_kernel
from tritonq.backends.triton.kernels.epilogue import Pointers
from tritonq.backends.triton.steps import Step
from tritonq.backends.triton.tiling import lookup, rules, table
from tritonq.backends.triton.tiling.configs import PLAIN, MatmulConfig, QuantizeConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.benchmark import timing
from tritonq.cli import main
from tritonq.tuner import candidates
from tritonq.tuning_problems import problem_of

TILES = MatmulConfig("decode", 32, 256, 256, 8, 2), MatmulConfig("grouped", 128, 256, 256, 8, 2)


@pytest.fixture
def no_verdicts(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selfcheck, "cache", cache)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "proven", set())
    monkeypatch.setattr(precompile, "done", set())
    return tmp_path / "tritonq" / "checks"


@pytest.fixture
def unchecked(cuda, no_verdicts, monkeypatch):
    """A layer on a GPU that has no verdicts yet, an input, and the right output."""
    layer, x = tritonq.nn.Int8Linear.from_float(nn.Linear(64, 96, device=cuda)), torch.randn(3, 64, device=cuda)
    with torch.no_grad():
        with tritonq.use_backend("reference"):
            expected = layer(x)
        monkeypatch.setattr(probes, "fault", mock.Mock(wraps=probes.fault))
        monkeypatch.setattr(Step, "fault", mock.create_autospec(Step.fault, side_effect=Step.fault))
        lookup.reload()
        yield layer, x, expected
    lookup.reload()


def spoil(monkeypatch, *names):
    """These kernels get one value of their output wrong."""
    real = launch.launch

    def spoilt(kernel, grid, device, *args, **options):
        binary = real(kernel, grid, device, *args, **options)
        if kernel.fn.__name__.removesuffix("_kernel") in names:
            out = next((arg.out for arg in args if isinstance(arg, Pointers)), args[1 if "attention" in names else 2])
            out.view(-1)[-1] += 64
        return binary

    monkeypatch.setattr(launch, "launch", spoilt)


def probed():
    """The kinds of the probes and of the steps that have been tried."""
    return [call.args[0] for call in probes.fault.call_args_list] + [
        call.args[0].kind for call in Step.fault.mock_calls
    ]


def forget():
    """As in a later process."""
    selfcheck.verdicts.clear(), selfcheck.proven.clear(), probes.fault.reset_mock(), Step.fault.reset_mock()
    lookup.reload()


@contextlib.contextmanager
def binaries():
    """The hashes of the binaries that are compiled, that the self-check launches, and that this thread launches."""
    found, real, caller = (
        {"compiled": set(), "checked": set(), "run": set()},
        triton.JITFunction.run,
        threading.get_ident(),
    )

    def run(kernel, *args, warmup, **options):
        binary = real(kernel, *args, warmup=warmup, **options)
        if not isinstance(binary, triton.FutureKernel):
            found["compiled" if warmup else "run" if threading.get_ident() == caller else "checked"].add(binary.hash)
        return binary

    with mock.patch.object(triton.JITFunction, "run", run):
        yield found


def test_each_kind_is_checked_once_and_remembered_on_disk(unchecked):
    layer, x, expected = unchecked
    torch.testing.assert_close(layer(x), expected)
    layer(torch.cat([x, x[:1]]))
    assert sorted(kind for kind in probed() if kind != probes.DEPENDENT) == [probes.REPLAY, "matmul decode", "quantize"]
    forget()
    assert kernels(lambda: layer(x)) == ["quantize", "decode"]
    assert probed() == []


@torch.no_grad()
def test_a_models_own_binaries_are_all_compiled_and_checked_in_its_first_call(cuda, no_verdicts, monkeypatch):
    monkeypatch.delenv("TRITONQ_PRECOMPILE")
    monkeypatch.setattr(replay, "replays", {})
    if IS_PRETEND:  # the interpreter has a tile for each power of two, which takes long to check
        monkeypatch.setattr(rules, "matmul_config", lambda gpu, m, n, k: TILES[m > 32])
        monkeypatch.setattr(rules, "quantize_config", lambda gpu, m, width: QuantizeConfig(64, 256, 4))
    model = tritonq.convert(models.causal("gemma2", num_hidden_layers=1, head_dim=16).to(cuda, torch.bfloat16))
    ids, padding = models.tokens(2, 40).to(cuda), {"attention_mask": torch.tensor([[0, 1, 1], [1, 1, 1]], device=cuda)}
    with binaries() as first:
        model(ids[:1, :17])
    with binaries() as later:
        model(ids)
        for options in ({}, padding, {"cache_implementation": "static", "disable_compile": True}):
            model.generate(ids[:, :3], max_new_tokens=2, do_sample=False, pad_token_id=0, **options)
    assert later["run"] - first["run"]
    assert first["run"] | later["run"] <= first["compiled"] <= first["checked"]
    assert not later["checked"]


def test_a_tile_that_does_not_compile_gives_way_and_is_not_tried_again(unchecked, monkeypatch):
    layer, x, expected = unchecked
    warmup = mock.Mock(side_effect=launch.PTXASError("no such instruction"))
    monkeypatch.setattr(decode_kernel, "warmup", warmup)
    with pytest.warns(tritonq.TritonqWarning, match="'matmul decode .* does not compile .*no such instruction"):
        torch.testing.assert_close(layer(x), expected)
    assert kernels(lambda: layer(torch.cat([x, x[:1]]))) == ["quantize", "grouped"]
    assert warmup.call_count == 1
    assert re.search(r"matmul decode \d+x\d+x\d+ does not compile", tritonq.report(layer).backend)


def test_without_memory_for_a_steps_check_the_probe_of_its_kind_decides(unchecked, no_verdicts):
    layer, x, _ = unchecked
    Step.fault.side_effect = torch.OutOfMemoryError("the GPU is full")
    assert kernels(lambda: layer(x)) == ["quantize", "decode"]
    assert {"quantize", "matmul decode"} <= {call.args[0] for call in probes.fault.call_args_list}


@torch.no_grad()
def test_a_wrong_attention_gives_way_to_the_models_own(cuda, no_verdicts, monkeypatch):
    (fused, plain), ids = both(models.causal("llama", num_hidden_layers=1).to(cuda)), models.tokens(1, 2).to(cuda)
    monkeypatch.setattr(replay, "replays", {})
    spoil(monkeypatch, "attention")
    caches = [transformers.DynamicCache() for _ in range(2)]
    with pytest.warns(tritonq.TritonqWarning, match="'attention' failed its check"):
        assert_same(
            *(own(ids, past_key_values=cache).logits for own, cache in zip((fused, plain), caches, strict=True))
        )
    assert caches[0].get_seq_length() == 2


@pytest.mark.parametrize("waits", [True, False])
def test_the_probe_of_dependent_launch_fails_if_a_kernel_does_not_wait(monkeypatch, waits):
    """On a model of the GPU, in which a kernel that does not wait ends before the slow one that it follows."""
    held = []

    def launch_in_the_model(kernel, grid, device, *args, **options):
        assert options["launch_pdl"]
        arguments = dict(zip(kernel.arg_names, args, strict=True)) | {"DEPENDENT": False}
        is_slow = arguments.get("rounds", 0) > 10_000
        arguments |= {"rounds": 0} if is_slow else {}
        held.insert(len(held) * waits, functools.partial(interpreter.run, kernel, grid, *arguments.values()))
        while held and not is_slow:
            held.pop(0)()

    monkeypatch.setattr(launch, "gpu_of", lambda device: KNOWN_GPUS[90])
    monkeypatch.setattr(launch, "launch", launch_in_the_model)
    monkeypatch.setattr(probes, "_K", 64)
    assert (probes.fault(probes.DEPENDENT, torch.device("cpu")) is None) == waits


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
    with pytest.warns(
        tritonq.TritonqWarning, match=rf"'{kind} \S+' failed its check on .*: \d+ of \d+ values are wrong"
    ):
        torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(2 * x) - layer.bias, 2 * (expected - layer.bias))
    assert kernels(lambda: layer(x)) == left
    assert re.search(rf"{kind} \S+ failed its check", tritonq.report(layer).backend)

    forget()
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
    with mock.patch.object(Step, "fault", side_effect=OSError("no space left")):
        with pytest.warns(tritonq.TritonqWarning, match="OSError: no space left"):
            torch.testing.assert_close(layer(x), expected)
    forget()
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
        sandbox.Sandbox, "call", lambda box, check: "wrong" if "matmul decode" in repr(check.func) else None
    )
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        with pytest.warns(tritonq.TritonqWarning, match="'matmul decode .*' failed its check"):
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
    assert call.call_args.args[0].args[0] == "matmul quantizing"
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
