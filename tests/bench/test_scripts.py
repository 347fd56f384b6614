"""Each benchmark's code, on the CPU at tiny sizes."""

import copy
import itertools
import shutil
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import pandas as pd
import pytest
import torch

import tritonq
from bench import blocks, check, conversion, gpu, linear, llama, models, results, targets
from tests.models import llama as llama_model
from tests.models import tokens
from tests.support import ROOT, sqnr
from tritonq.backends.triton.tiling import table
from tritonq.benchmark import timing


def test_the_gpu_command_rehearsed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling takes a minute
    steps = ["--steps", "check", "tests", "tune", "linear", "conv", "generation", "llama"]
    assert gpu.main(["--rehearse", *steps, "--out", str(tmp_path), "--commit", "abc", "--seconds", "3000"]) == 0, (
        capsys.readouterr().out
    )
    assert [len(pd.read_csv(*tmp_path.glob(f"cpu-*/{name}.csv"))) for name in ("check", *steps[5:])] == [18, 4, 4, 2]
    (tuned,), (stored,) = map(pd.read_csv, tmp_path.glob("cpu-*/tune.csv")), tmp_path.glob("cpu-*/tuning.json")
    assert len(table.read(stored)) == (tuned.status == "tuned").sum() > 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/linear.csv"))
    assert set(rows.commit) == {"abc"}
    assert linear.block_speedups(rows).tritonq.dropna().index.get_level_values("m").tolist() == [1, 70]
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        packed = {Path(name).name for name in archive.getnames()}
    assert {"check.csv", "doctor.log", "tuning.json", "steps.txt", "targets.txt"} <= packed


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("raise SystemExit(3)", "FAILED"), ("import os; os._exit(75)", "unfinished"), ("while True: pass", "TIMED OUT")],
)
def test_a_step_that_fails_or_hangs_is_reported(tmp_path, code, outcome):
    assert gpu.step("step", ["timeit", "-n1", code], 2 if "while" in code else 60, tmp_path / "log") == outcome


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Runs the command on steps that pass at once, but for those named. Gives its status, the steps and the time."""

    def run(*options, **outcomes):
        now, ran = [0.0], []

        def step(name, arguments, seconds, log, **environment):
            if name != "doctor":  # which runs beside the check
                now[0] += (seconds + gpu._GRACE_SECONDS) * (name in outcomes)
                ran.append(name)
            assert (Path(environment["TRITONQ_TUNING_TABLE"]).name == "tuning.json") == ("tune" in name)
            return outcomes.get(name, "passed")

        monkeypatch.setattr(gpu, "step", step)
        monkeypatch.setattr(gpu, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
        return gpu.main(["--rehearse", *options]), ran, now[0]

    monkeypatch.setattr(gpu.results, "RESULTS", tmp_path / "results")
    monkeypatch.setattr(gpu, "_REHEARSALS", tmp_path / "rehearsal")
    return run


def test_a_failed_step_does_not_lose_the_others_and_all_end_in_time(rehearse):
    assert rehearse(check="FAILED")[:2] == (1, gpu._USUAL)
    status, ran, seconds = rehearse("--steps", *gpu._USUAL, **dict.fromkeys(gpu._USUAL, "TIMED OUT"))
    assert (status, ran[:5]) == (1, ["check", "llama", "linear", "conv", "tune"])
    assert seconds <= 570.01


def test_a_second_run_goes_on_from_the_archive_alone(rehearse, tmp_path, monkeypatch):
    archive = tmp_path / "run.tar.gz"
    assert rehearse("--archive", str(archive), tune="unfinished", conv="unfinished")[:2] == (0, gpu._USUAL)
    shutil.rmtree(tmp_path / "rehearsal")
    with tarfile.open(archive) as file:
        file.extractall(tmp_path / "rehearsal", filter="data")
    assert rehearse(doctor="FAILED")[:2] == (0, ["conv", "tune", "linear-tuned", "llama-tuned"])
    assert rehearse()[1] == []
    monkeypatch.setattr(gpu, "_code", lambda: "changed")
    assert rehearse(doctor="FAILED")[:2] == (1, gpu._USUAL)
    assert rehearse()[1] == ["check"]


def test_a_rehearsal_stays_out_of_the_published_results(rehearse, tmp_path):
    assert rehearse()[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["rehearsal"]


def test_an_archive_that_cannot_be_written_is_refused_before_any_step(rehearse, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        rehearse("--archive", str(tmp_path / "missing" / "run.tar.gz"))


def test_the_tests_resume_and_skip_what_needs_a_missing_package(tmp_path):
    (tmp_path / "test_absent.py").write_text("import a_package_that_is_missing")
    (tmp_path / "test_some.py").write_text("def test_good(): pass\ndef test_bad(): import tritonq_is_broken")

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.resume", "--done=done.txt", *options]
        environment = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout.splitlines()[-1].rpartition(" in ")[0]

    assert run("--seconds=0") == (results.UNFINISHED, "3 skipped")
    assert run() == (1, "1 failed, 1 passed, 1 skipped")
    assert run() == (1, "1 failed, 2 skipped")


@pytest.mark.parametrize(("wrong_call", "fault"), [(1, "differs from the reference"), (3, "1 repeats gave other bits")])
def test_the_check_finds_one_wrong_value(wrong_call, fault):
    out, calls = torch.randn(64, 64), itertools.count()

    def run():
        return out.index_put((torch.tensor(5), torch.tensor(7)), out[5, 7] + 0.1 * (next(calls) == wrong_call))

    assert fault in check._compare(check._Case("case", run, 4))["fault"]
    assert check._compare(check._Case("case", run, 4))["fault"] == ""


def test_targets_take_the_worst_graphed_figure_and_only_when_all_are_there(tmp_path):
    """The figures are made up."""
    rows = [
        {"model": "llama-3-8b", "projections": name, "count": 1, "m": m, "rival": rival, "mode": mode, "tops": m / 4}
        | {"median_us": 100 if rival == "float" or mode == "eager" else 40 + m / 100}
        for name in ("qkv", "o", "gate_up", "down")
        for m, rival, mode in itertools.product((1, 16, 4096), ("float", "tritonq"), ("eager", "graphed"))
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "linear.csv")
    decode = {"model": "llama-3-8b, tuned", "rival": "tritonq", "mode": "graphed", "prompt_tokens": 4096}
    pd.DataFrame([decode | {"batch": batch, "speedup": 1 + batch} for batch in (1, 8)]).to_csv(tmp_path / "llama.csv")
    pd.DataFrame({"model": "resnet-50", "rival": "tritonq", "speedup": [1] * 6 + [128]}).to_csv(tmp_path / "conv.csv")
    found = targets.table(tmp_path)
    assert found.untuned.fillna(0).tolist() == pytest.approx([1024, 0, 100 / 40.16, 0, 0, 0, 2, 0])
    assert found.tuned.fillna(0).tolist() == [0, 0, 0, 0, 0, 2, 0, 0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@torch.no_grad()
def test_the_rivals_decode_steps_repeat_are_right_and_copy_no_keys(backend, monkeypatch):
    model, ids = llama_model(), tokens(2, 6)
    expected = model(torch.cat([ids, ids[:, -1:]], dim=1)).logits[:, -1:]
    with tritonq.use_backend(backend):
        rivals = {"float": model, "tritonq": tritonq.convert(copy.deepcopy(model))}
        steps = llama._decode_steps(rivals, ids)
        monkeypatch.setattr("transformers.integrations.sdpa_attention.repeat_kv", None)
        with llama._same_attention(rivals, ids.device):
            for _ in range(2):
                assert sqnr(steps["tritonq"]().logits, expected) > 20
                assert sqnr(steps["float"]().logits, expected) > 80


def test_the_whole_model_is_timed_eager_and_graphed(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(timing, "_MIN_CALLS", 1)
    options = "--model tiny --layers 1 --prefill 4 --context 4 --batches 1 --rounds 1 --dtype float16".split()
    assert llama.main([*options, "--device", str(cuda), "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("*/llama.csv"))
    for rival in ("tritonq", "int_mm"):
        assert rows[rows.rival == rival]["mode"].tolist() == ["eager", "graphed", "eager"], rows.error.tolist()


def test_a_block_sums_its_seven_projections():
    times = [("float", 1, 6, 10), ("float", 1, 1, 60), ("ours", 1, 6, 5), ("ours", 1, 1, 10), ("float", 2, 6, 1)]
    rows = pd.DataFrame(times, columns=["rival", "m", "count", "median_us"]).assign(model="a", mode="eager")
    assert linear.block_speedups(rows).ours.to_dict() == {("a", "eager", 1): 3}


def test_a_rerun_replaces_its_own_rows(tmp_path):
    for length in ("4", "6"):
        options = ["--models", "tiny", "--cases", f"2x{length}", "--rounds", "1", "--device", "cpu"]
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


def test_fluxs_blocks_are_checked_and_timed_beside_the_faster_float(tmp_path):
    flux = pytest.importorskip("bench.flux")
    assert flux.main(["--device", "cpu", "--out", str(tmp_path), *gpu._STEPS["flux"].rehearsal.split()]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/flux.csv"))
    assert rows[rows.rival == "float"].groupby("model").speedup.max().tolist() == [1, 1]
    assert rows[rows.rival == "tritonq"].sqnr.between(30, 80).tolist() == [True] * 4
