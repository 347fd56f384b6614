import json
from pathlib import Path
from unittest import mock

import pytest
import transformers

import tritonq
from tests import models
from tritonq.backends.triton.tiling import rules, table
from tritonq.cli import main
from tritonq.tuner import autotune


@pytest.fixture
def instant_search(monkeypatch):
    def by_rule(gpu, key, problem, *_):
        config = rules.matmul_config(gpu, key.m, key.n, key.k) if key.n else rules.quantize_config(gpu, key.m, key.k)
        return table.Entry(key, config, 1, 1)

    monkeypatch.setattr(autotune, "_search", mock.Mock(wraps=by_rule))


@pytest.mark.usefixtures("instant_search")
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_config_alone_tunes_what_the_converted_model_looks_up(model_folder, calibrated):
    Path(model_folder, "model.safetensors").unlink()
    options = ["--rows", "1", "--device", "cpu", "--backend", "triton", *["--calibrated"] * calibrated]
    assert main(["tune", f"{model_folder}/config.json", *options]) == 0
    model = tritonq.convert(models.llama(), calibration=models.tokens() if calibrated else None)
    with tritonq.use_backend("triton"):
        assert tritonq.autotune(model, rows=[1]).status.tolist() == ["known"] * 11
    assert autotune._search.call_count == 11


@pytest.mark.usefixtures("instant_search")
def test_shapes(capsys):
    assert main(["tune", "--shapes", "96x100", "--bias", "--device", "cpu", "--backend", "triton", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == 17
    assert {(row["epilogue"], row["n"], row["k"]) for row in rows} == {
        ("smooth+rotate", 0, 100),
        ("bias", 96, 128),
        ("smooth+rotate+bias", 96, 128),
    }


def test_without_a_gpu(capsys):
    assert main(["tune", "--shapes", "8x8", "--device", "cpu"]) == 1
    assert "on a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [[], ["--shapes", "8"], ["--shapes", "0x8"], ["--shapes", "2097153x8"], ["model", "--shapes", "8x8"]]
)
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments])


@pytest.mark.usefixtures("instant_search")
@pytest.mark.parametrize("calibrated", [[], ["--calibrated"]])
def test_a_vision_model(tmp_path, capsys, calibrated):
    transformers.ResNetConfig(hidden_sizes=[64], depths=[1]).save_pretrained(tmp_path)
    assert (
        main(["tune", str(tmp_path), "--rows", "9", "--device", "cpu", "--backend", "triton", "--json", *calibrated])
        == 0
    )
    assert {row["op"] for row in json.loads(capsys.readouterr().out)} == {"conv"}
