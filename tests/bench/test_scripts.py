"""Each benchmark's code, on the CPU at tiny sizes."""

import types

import pandas as pd
import pytest
import torch

from bench import blocks, conversion, gpu, linear, llama, models
from tritonq.backends.triton.tiling import table
from tritonq.benchmark import timing


def test_the_gpu_command_rehearsed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling the peer takes a minute
    steps = ["--steps", "tests", "tune", "linear", "conv", "generation", "llama"]
    assert gpu.main(["--rehearse", *steps, "--out", str(tmp_path), "--commit", "abc", "--seconds", "3000"]) == 0, (
        capsys.readouterr().out
    )
    assert [len(pd.read_csv(*tmp_path.glob(f"cpu-*/{name}.csv"))) for name in steps[4:]] == [4, 4, 4]
    (tuned,), (stored,) = map(pd.read_csv, tmp_path.glob("cpu-*/tune.csv")), tmp_path.glob("cpu-*/tuning.json")
    assert len(table.read(stored)) == (tuned.status == "tuned").sum() > 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/linear.csv"))
    assert rows.error.isna().all()
    assert set(rows.commit) == {"abc"}
    speedups = linear.block_speedups(rows)
    assert {"tritonq", "int_mm"} <= set(speedups.dropna(axis=1))
    assert speedups.index.get_level_values("m").tolist() == [1, 70]


@pytest.mark.parametrize(("code", "outcome"), [("raise SystemExit(3)", "FAILED"), ("while True: pass", "TIMED OUT")])
def test_a_step_that_fails_or_hangs_is_reported(tmp_path, code, outcome):
    assert gpu.step("step", ["timeit", "-n1", code], 2 if "while" in code else 60, tmp_path / "log") == outcome


def test_a_failed_step_does_not_lose_the_others_and_all_end_in_time(tmp_path, monkeypatch, capsys):
    now, ran = [0.0], []

    def step(name, arguments, seconds, log, **environment):
        now[0] += (seconds + gpu._GRACE_SECONDS) * (name != "doctor")  # which runs beside the tests
        ran.append(name)
        return "TIMED OUT"

    monkeypatch.setattr(gpu, "step", step)
    monkeypatch.setattr(gpu, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    assert gpu.main(["--rehearse", "--out", str(tmp_path)]) == 1
    assert ran[2:] == ["tune", "linear", "llama", "conv"]
    assert now[0] <= 570.01


def test_a_rehearsal_stays_out_of_the_published_results(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.results, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(gpu, "_REHEARSALS", tmp_path / "rehearsal")
    monkeypatch.setattr(gpu, "step", lambda *_, **__: "passed")
    assert gpu.main(["--rehearse"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["rehearsal"]


def test_the_whole_model_is_timed_eager_and_graphed(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "_MIN_CALLS", 1)
    options = "--model tiny --layers 1 --prefill 4 --context 4 --batches 1 --rounds 1 --dtype float16".split()
    assert llama.main([*options, "--device", str(cuda), "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("*/llama.csv"))
    for rival in ("tritonq", "int_mm"):
        assert rows[rows.rival == rival]["mode"].tolist() == ["eager", "eager", "graphed"], rows.error.tolist()


def test_a_block_sums_its_seven_projections():
    times = [("float", 1, 6, 10), ("float", 1, 1, 60), ("ours", 1, 6, 5), ("ours", 1, 1, 10), ("float", 2, 6, 1)]
    rows = pd.DataFrame(times, columns=["rival", "m", "count", "median_us"]).assign(model="a", mode="eager")
    assert linear.block_speedups(rows).ours.to_dict() == {("a", "eager", 1): 3}


def test_a_rerun_replaces_its_own_rows(tmp_path):
    for tokens in ("4", "6"):
        options = ["--models", "tiny", "--cases", f"2x{tokens}", "--rounds", "1", "--device", "cpu"]
        assert models.main([*options, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/models.csv"))
    assert rows.prompt_tokens.tolist() == [6] * 8


def test_conversion_is_measured_at_two_sizes(tmp_path):
    options = ["--layers", "1", "--width", "64", "--recipes", "load", "--device", "cpu"]
    assert conversion.main([*options, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/conversion.csv"))
    assert rows.model.tolist() == ["1 x Linear(64, 64)", "10 x Linear(64, 64)"]
    assert (rows.seconds > 0).all()


def test_a_blocks_work_is_counted_in_torch_and_in_triton():
    rows = {row["rival"]: row for row in blocks.work("tiny", 1)}
    assert [rows[rival]["launches"] for rival in ("float", "unfused", "fused")] == [7 + 2 * 8 + 2, 14 + 2 * 8 + 2, 8]
    assert rows["fused, quantizing"]["launches"] == 4
    assert rows["fused"]["bytes_per_token"] < rows["unfused"]["bytes_per_token"] < rows["float"]["bytes_per_token"]
