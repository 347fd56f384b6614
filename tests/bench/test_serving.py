from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from bench import publish, serving, serving_load
from tests.cli.conftest import write_model


@pytest.fixture
def options(tmp_path, monkeypatch):
    for script in (serving, serving_load):
        monkeypatch.setattr(script, "client_process", ThreadPoolExecutor)  # a process would take seconds to start
    return ["--model", write_model(tmp_path / "model", max_position_embeddings=512), "--device", "cpu", "--rounds", "1"]


def test_each_measure_has_its_peer(options, tmp_path):
    sizes = ["--floats", "float32", "--users", "3", "--tokens", "6", "--prompt-tokens", "100"]
    assert serving.main([*options, *sizes, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/serving.csv"))
    assert rows.rival.tolist() == ["tritonq", "generate", "tritonq", "float32", "tritonq", "the first turn"]
    _, _, *lines = publish._TABLES["serving"](rows).splitlines()
    ratios = [float(line.split("|")[-2]) for line in lines]
    assert ratios == pytest.approx(rows["median"][::2].to_numpy() / rows["median"][1::2].to_numpy(), abs=0.006)


def test_the_load_has_clients_who_stay_and_clients_who_leave(options, capsys):
    assert serving_load.main([*options, "--clients", "4", "--requests", "1"]) == 0
    assert " answered, 1 left a stream" in capsys.readouterr().out
