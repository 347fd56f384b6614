"""The tuner on the real kernels, with an injected timer."""

import itertools
import threading
from unittest import mock

import pytest
import torch
import triton
from torch import nn

import tritonq
from tests import models
from tests.support import assert_same_output, launches, run_python
from tritonq.backends.triton import launch
from tritonq.backends.triton.tiling import lookup, table
from tritonq.backends.triton.tiling.configs import MatmulConfig, QuantizeConfig
from tritonq.backends.triton.tiling.table import Entry
from tritonq.benchmark import timing
from tritonq.tuner import autotune, candidates, trial
from tritonq.tuning_problems import problem_of

FAST = MatmulConfig("decode", 16, 32, 64, 4, 3, split_k=2)
SLOW = FAST._replace(split_k=1)
FAST_QUANTIZE = QuantizeConfig(2, 64, 2)


@pytest.fixture
def model(kernel_device):
    with torch.no_grad():
        yield tritonq.convert(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).to(kernel_device))


@pytest.fixture
def times(monkeypatch):
    """Microseconds by configuration or rival; 10 for any other. The candidates are the configurations named here."""
    named = {FAST: 2, SLOW: 5, FAST_QUANTIZE: 4, "int8": 8, "float": 12}

    def first_round(gpu, key, exhaustive):
        kind = QuantizeConfig if key.op == "quantize" else MatmulConfig
        fitting = [config for config in named if isinstance(config, kind) and config.fits(gpu, key.m, key.k)]
        return [config for config in fitting if (config[0] == "quantizing") == (key.op == "linear")]

    monkeypatch.setattr(candidates, "first_round", first_round)
    monkeypatch.setattr(candidates, "neighbours", lambda *_: [])
    monkeypatch.setattr(
        timing, "measure", lambda rivals, *_: {n: timing.Timing(*[named.get(n, 10)] * 3) for n in rivals}
    )
    return named


def test_the_stored_winner_is_what_gets_launched(model, times, kernel_device):
    x = torch.randn(5, 128, device=kernel_device)
    expected, state = model(x), torch.get_rng_state()
    frame = tritonq.autotune(model, rows=[1, 5])
    assert frame[["op", "m", "status", "default_us", "best_us", "gain"]].to_numpy().tolist() == [
        ["quantize", 16, "tuned", 10, 4, 2.5],
        ["matmul", 16, "tuned", 10, 2, 5],
        ["linear", 16, "tuned", 10, 10, 1],
    ]
    assert frame.vs_float[1] == 1.5
    assert torch.equal(torch.get_rng_state(), state)
    assert launches(lambda: model[0](x)) == [("quantize", (3,)), ("decode", (4, 2))]
    assert_same_output(model(x), expected)
    assert launches(lambda: model[0](x.repeat(4, 1)))[1][1][1] == 1  # 20 rows are another bucket, and not split


def test_one_launch_is_taken_where_it_wins(model, times, kernel_device):
    x = torch.randn(5, 128, device=kernel_device)
    expected = model(x)
    times[FAST._replace(variant="quantizing")] = 1
    assert tritonq.autotune(model, rows=[5]).best_us.tolist() == [4, 2, 1]
    assert launches(lambda: model[0](x)) == [("decode", (4, 2))]
    assert_same_output(model(x), expected)
    assert len(launches(lambda: model[0](x.repeat(4, 1)))) == 2


def test_a_second_process_searches_nothing(model, times, kernel_device, pytestconfig):
    if pytestconfig.getoption("--compile-for"):
        pytest.skip("the second process would not pretend to have that GPU")
    tritonq.autotune(model, rows=[1])
    script = f"""
        import torch, tritonq.benchmark.timing
        tritonq.benchmark.timing.measure = None
        model = tritonq.convert(torch.nn.Linear(128, 128, device="{kernel_device}"))
        print(*tritonq.autotune(model, rows=[1]).status)
    """
    assert run_python(script, TRITONQ_BACKEND="triton").split() == ["known"] * 3


def test_candidates_compile_off_the_main_thread(model, times, monkeypatch):
    compiled, real = [], launch.Compiler.launch

    def precompile(runner, kernel, grid, *args, **options):
        real(runner, kernel, grid, *args, **options)
        compiled.append((grid, threading.current_thread() is threading.main_thread()))

    monkeypatch.setattr(launch.Compiler, "launch", precompile)
    tritonq.autotune(model, rows=[1])
    assert {((8,), False), ((4, 2), False), ((4, 1), False)} <= set(compiled)


def test_a_first_call_times_nothing_and_writes_nothing(model, kernel_device, monkeypatch):
    monkeypatch.setattr(timing, "measure", None)
    assert len(launches(lambda: model[0](torch.randn(5, 128, device=kernel_device)))) == 2
    assert not lookup.user_table().parent.exists()


@pytest.mark.parametrize("fault", ["writes nothing", "is off by a little", "does not compile"])
def test_a_faulty_candidate_cannot_win(model, times, monkeypatch, recwarn, fault):
    real = trial.matmul

    def faulty(x, weight, epilogue, config, runner, dependent):
        if config != FAST:
            return real(x, weight, epilogue, config, runner, dependent)
        if fault == "does not compile":
            raise triton.OutOfResources(2, 1, "shared memory")
        if fault == "writes nothing":
            return runner.empty((len(x), len(weight)), epilogue.out_dtype, x.device)
        return real(x, weight, epilogue, config, runner, dependent) * 1.001

    monkeypatch.setattr(trial, "matmul", faulty)
    assert tritonq.autotune(model, rows=[1]).best_us.tolist() == [4, 5, 10]
    assert any("wrong result" in str(warning.message) for warning in recwarn) == (fault != "does not compile")


def test_it_resumes_after_an_interruption_and_after_its_budget(model, times, monkeypatch):
    real = autotune._search

    def interrupted(gpu, key, *rest):
        if key.op == "matmul":
            raise KeyboardInterrupt
        return real(gpu, key, *rest)

    with mock.patch.object(autotune, "_search", interrupted), pytest.raises(KeyboardInterrupt):
        tritonq.autotune(model, rows=[1])
    clock = mock.Mock(monotonic=itertools.count().__next__)  # a second passes at each look
    with mock.patch.object(autotune, "time", clock), pytest.warns(tritonq.TritonqWarning, match="3 of 5 searches left"):
        assert tritonq.autotune(model, rows=[1, 32], budget=1.5).status.tolist() == [
            "known",
            "tuned",
            *["skipped"] * 3,
        ]
    assert tritonq.autotune(model, rows=[1, 32]).status.tolist() == ["known"] * 2 + ["tuned"] * 3
    times[SLOW] = 1
    assert tritonq.autotune(model, rows=[1], retune=True).best_us.tolist() == [4, 1, 10]


def test_report_says_where_int8_loses(model, times):
    tritonq.autotune(model, rows=[1])
    assert "slower" not in str(tritonq.report(model))
    times["float"] = 7
    tritonq.autotune(model, rows=[1, 32, 50], retune=True)
    assert tritonq.report(model).to_frame().slower_at.tolist() == ["16, 32, 64"] * 2
    assert "slower than float at M = 16, 32, 64" in str(tritonq.report(model))


def test_an_entry_that_cannot_launch_gives_way_to_the_rule(model, kernel_device, monkeypatch):
    x = torch.randn(5, 128, device=kernel_device)
    expected, real = model(x), launch.launch
    table.merge(lookup.user_table(), [Entry(problem_of(model[0]).matmul_key(launch.gpu_of(x.device), 5), FAST, 1, 2)])
    lookup.reload()

    def refusing(kernel, grid, *args, **options):
        if grid == (4, 2):
            raise triton.OutOfResources(2, 1, "shared memory")
        return real(kernel, grid, *args, **options)

    monkeypatch.setattr(launch, "launch", refusing)
    with pytest.warns(tritonq.TritonqWarning, match="cannot launch"):
        assert torch.equal(model(x), expected)


def test_a_table_that_cannot_be_written_stops_tuning_but_not_inference(model, times, kernel_device, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be, which stops even root")
    with mock.patch.object(autotune, "_search", None), pytest.raises(tritonq.TritonqError, match="cannot write"):
        tritonq.autotune(model, rows=[1])
    assert model(torch.randn(5, 128, device=kernel_device)).isfinite().all()


def test_nothing_tunes_during_capture_or_tracing(model):
    with (
        mock.patch.object(torch.compiler, "is_compiling", return_value=True),
        pytest.raises(RuntimeError, match="traced"),
    ):
        tritonq.autotune(model)
    capturing = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with capturing, pytest.raises(RuntimeError, match="graph capture"):
        tritonq.autotune(model)


@pytest.mark.parametrize(
    ("convert", "options", "message"),
    [
        (False, {}, "call tritonq.convert"),
        (True, {}, "only the Triton kernels are tuned"),
        (True, {"rows": [0]}, "rows must be"),
        (True, {"rows": []}, "rows must be"),
        (True, {"budget": -1}, "budget must be"),
    ],
)
def test_bad_input(convert, options, message):
    layer = nn.Linear(8, 8)
    with pytest.raises(tritonq.TritonqError, match=message):
        tritonq.autotune(tritonq.convert(layer) if convert else layer, **options)


def test_a_real_search_with_the_real_timer(model, kernel_device):
    x = torch.randn(5, 128, device=kernel_device)
    expected = model(x)
    frame = tritonq.autotune(model, rows=[5])
    assert (frame.status == "tuned").all()
    assert (frame.gain >= 1).all()
    assert_same_output(model(x), expected)


def test_experts_are_tuned_too(times, kernel_device):
    experts, x = models.causal("mixtral").model.layers[0].mlp.experts, torch.randn(2, 64, device=kernel_device)
    routing = torch.tensor([[0, 1], [3, 1]], device=kernel_device), torch.ones(2, 2, device=kernel_device)
    expected = tritonq.convert(experts.to(kernel_device))(x, *routing)
    del times[FAST]
    frame = tritonq.autotune(experts, rows=[2]).query("op == 'experts'")
    assert frame[["epilogue", "n", "gain"]].to_numpy().tolist() == [["experts=4", 192, 2], ["experts=4", 64, 2]]
    assert launches(lambda: experts(x, *routing))[1::2] == [("experts", (4 * 6,)), ("experts", (4 * 2,))]
    assert_same_output(experts(x, *routing), expected)


def conv_chain():
    return nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1), nn.SiLU()).eval()


@pytest.mark.parametrize(
    ("build", "make_input", "options", "ops"),
    [
        (lambda: models.llama(num_hidden_layers=1), lambda: models.tokens(1, 3), {}, {"quantize", "matmul", "linear"}),
        (conv_chain, lambda: torch.randn(1, 16, 8, 8), {}, {"conv"}),
        (
            conv_chain,
            lambda: torch.randn(1, 16, 8, 8).to(memory_format=torch.channels_last),
            {"activations": "static"},
            {"conv"},
        ),
    ],
)
@torch.no_grad()
def test_every_launch_of_an_example_is_tuned_fusions_and_all(times, kernel_device, build, make_input, options, ops):
    model, x = build().to(kernel_device), make_input().to(kernel_device)
    times[MatmulConfig("grouped", 64, 32, 64, 4, 3)] = 7
    del times[FAST], times[SLOW]
    tritonq.convert(model, calibration=[x], **options)
    assert set(tritonq.autotune(model, example_inputs=x).op) == ops
    with mock.patch.object(lookup, "find", wraps=lookup.find) as find:
        launches(lambda: model(x))
    assert find.call_count
    assert all(lookup.find(*made.args) for made in find.call_args_list)


@torch.no_grad()
def test_the_modules_from_codes_to_codes_are_tuned(times, kernel_device):
    modules = nn.ModuleList([tritonq.nn.LinearTanh(40, 8), tritonq.nn.BatchMatMulActivation(3, 5, 8)]).to(kernel_device)
    del times[FAST], times[SLOW]
    assert tritonq.autotune(modules, rows=[5]).op.tolist() == ["matmul", "bmm"]
    with mock.patch.object(lookup, "find", wraps=lookup.find) as find:
        for module, shape in zip(modules, [(5, 40), (3, 5, 5)], strict=True):
            module(tritonq.QTensor.quantize(torch.randn(shape, device=kernel_device), 0.1))
    assert [lookup.find(*made.args) is not None for made in find.call_args_list] == [True, True]
