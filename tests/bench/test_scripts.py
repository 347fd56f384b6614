"""Each benchmark's code, on the CPU at tiny sizes."""

import pandas as pd
import pytest

from bench import conversion, gpu, layers, models


def test_the_gpu_command_rehearsed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling the peer takes a minute
    assert gpu.main(["--rehearse", "--out", str(tmp_path), "--commit", "abc"]) == 0, capsys.readouterr().out
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/layers.csv"))
    assert rows.error.isna().all()
    assert set(rows.commit) == {"abc"}
    speedups = layers.block_speedups(rows)
    assert {"tritonq", "int_mm"} <= set(speedups.dropna(axis=1))
    assert speedups.index.get_level_values("m").tolist() == [1, 70]


@pytest.mark.parametrize(("code", "outcome"), [("raise SystemExit(3)", "FAILED"), ("while True: pass", "TIMED OUT")])
def test_a_step_that_fails_or_hangs_is_reported(tmp_path, code, outcome):
    assert gpu.step("step", ["timeit", "-n1", code], 2 if "while" in code else 60, tmp_path / "log") == outcome


def test_a_block_sums_its_seven_projections():
    times = [("float", 1, 6, 10), ("float", 1, 1, 60), ("ours", 1, 6, 5), ("ours", 1, 1, 10), ("float", 2, 6, 1)]
    rows = pd.DataFrame(times, columns=["rival", "m", "count", "median_us"]).assign(model="a", mode="eager")
    assert layers.block_speedups(rows).ours.to_dict() == {("a", "eager", 1): 3}


def test_a_rerun_replaces_its_own_rows(tmp_path):
    for tokens in ("4", "6"):
        options = ["--models", "tiny", "--batches", "2", "--prompt-tokens", tokens, "--device", "cpu"]
        assert models.main([*options, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/models.csv"))
    assert rows.prompt_tokens.tolist() == [6] * 4


def test_conversion_is_measured_at_two_sizes(tmp_path):
    options = ["--layers", "1", "--width", "64", "--recipes", "static", "--device", "cpu"]
    assert conversion.main([*options, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/conversion.csv"))
    assert rows.model.tolist() == ["1 x Linear(64, 64)", "10 x Linear(64, 64)"]
    assert (rows.seconds > 0).all()
