import json

import torch

from tritonq import backends
from tritonq.cli import main


def test_it_names_what_is_in_use(device, capsys):
    assert main(["doctor", "--json", "--device", str(device)]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert torch.__version__.startswith(facts["torch"])
    assert "tuning.json" in facts["tuning"]
    assert facts["cache"].endswith("tritonq")
    assert facts["check"] == "quantize and matmul match the reference"
    assert set(facts["kernels"].values()) == ({"passed"} if facts["backend"].startswith("triton") else set())


def test_a_wrong_back_end_fails_it(monkeypatch, capsys):
    sound = backends.select(torch.device("cpu"))
    monkeypatch.setattr(backends, "select", lambda device: sound._replace(matmul=lambda *args: sound.matmul(*args) + 1))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert "FAILED at 3 rows and 130 rows" in capsys.readouterr().out
