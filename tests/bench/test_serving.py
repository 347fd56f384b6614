import pandas as pd

from bench import serving
from tests.cli.conftest import write_model


def test_both_servers_are_measured_for_each_number_of_users(tmp_path):
    options = ["--floats", "float32", "--users", "1", "3", "--tokens", "6", "--rounds", "1", "--device", "cpu"]
    assert serving.main(["--model", write_model(tmp_path / "model"), *options, "--out", str(tmp_path)]) == 0
    (rows,) = map(pd.read_csv, tmp_path.glob("cpu-*/serving.csv"))
    assert rows[["users", "rival"]].values.tolist() == [[1, "tritonq"], [1, "float32"], [3, "tritonq"], [3, "float32"]]
    assert (rows.first_token_ms / 1e3 < rows.users * 6 / rows.tokens_per_second).all()
