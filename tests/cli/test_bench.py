import json

import pandas as pd
import pytest

from tritonq.cli import main


@pytest.mark.parametrize("weights", [[], ["--random-weights"]])
def test_rows_for_each_batch_phase_and_rival(model_folder, tmp_path, capsys, weights):
    options = ["--batches", "1", "3", "--prompt-tokens", "8", "--device", "cpu", "--csv", str(tmp_path / "rows.csv")]
    assert main(["bench", model_folder, *weights, *options]) == 0
    assert "output head in int8, embeddings in int8" in capsys.readouterr().out
    rows = pd.read_csv(tmp_path / "rows.csv").set_index(["batch", "phase", "rival"]).sort_index()
    assert len(rows) == 8
    tokens = (rows.tokens_per_second * rows.median_us / 1e6).round()
    assert tokens.xs("tritonq", level="rival").tolist() == [1, 8, 3, 24]
    prefill = rows.xs("prefill", level="phase")
    assert (prefill.peak_mb > prefill.weight_mb).all()
    assert prefill.weight_mb[1, "tritonq"] < prefill.weight_mb[1, "float"] / 3


def test_a_checkpoint_is_timed_as_it_was_saved(model_folder, tmp_path, capsys):
    def megabytes(*words):
        assert main(["bench", *words, "--batches", "1", "--prompt-tokens", "8", "--json"]) == 0
        return {row["rival"]: row["weight_mb"] for row in json.loads(capsys.readouterr().out)}

    assert main(["convert", model_folder, str(tmp_path / "int8"), "--exclude", "*.mlp"]) == 0
    capsys.readouterr()
    expected = megabytes(model_folder, "--exclude", "*.mlp", "--no-embeddings")
    assert megabytes(str(tmp_path / "int8")) == expected
    assert expected["float"] / 2 < expected["tritonq"] < expected["float"]


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "exceed the model's 64"), (["--csv", "no/such/folder.csv"], "cannot write")]
)
def test_a_mistake_is_caught_before_any_timing(model_folder, capsys, arguments, message):
    assert main(["bench", model_folder, *arguments]) == 1
    assert message in capsys.readouterr().err
