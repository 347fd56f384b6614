import json

import tritonq
from tests import models
from tritonq.cli import main


def test_it_prints_the_report_of_the_model_that_was_saved(tmp_path, capsys):
    model = tritonq.convert(models.t5(), exclude="*.wo")
    tritonq.save(model, tmp_path)
    assert main(["report", str(tmp_path), "--device", "cpu"]) == 0
    assert capsys.readouterr().out == f"{(expected := tritonq.report(model))}\n"
    assert main(["report", str(tmp_path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["coverage"] == expected.coverage
    assert [[row["name"], row["status"]] for row in facts["layers"]] == expected.to_frame().iloc[:, :2].values.tolist()


def test_a_float_model_is_refused(model_folder, capsys):
    assert main(["report", model_folder]) == 1
    assert "is a float model" in capsys.readouterr().err
