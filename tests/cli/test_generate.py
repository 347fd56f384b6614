import json
import sys
from unittest import mock

import pytest

from tritonq.backends.triton import launch
from tritonq.cli import main


def generate(capsys, *arguments):
    assert main(["generate", "--prompt", "w5 w6 w7", *arguments]) == 0
    return capsys.readouterr().out


def test_it_prints_text_back_end_memory_and_speed(model_folder, capsys):
    out = generate(capsys, model_folder, "--max-new-tokens", "3", "--device", "cpu")
    assert out.startswith("w")
    for part in ("back end: cpu", "float32      int8", "speed-up", "weights in memory", "prompt, tokens per second"):
        assert part in out


@pytest.mark.parametrize(("options", "kind"), [([], "int8"), (["--no-embeddings"], "float")])
def test_it_says_what_the_head_and_the_embeddings_are(model_folder, capsys, options, kind):
    out = generate(capsys, model_folder, "--max-new-tokens", "2", "--eager", *options)
    assert f"output head in {kind}, embeddings in {kind}" in out


@pytest.mark.gpu
def test_the_triton_back_end_makes_the_references_tokens(model_folder, capsys):
    options = (model_folder, "--max-new-tokens", "3", "--dtype", "float32", "--json", "--eager")
    expected = json.loads(generate(capsys, *options, "--backend", "reference"))
    with mock.patch.object(launch, "launch", wraps=launch.launch) as launched:
        actual = json.loads(generate(capsys, *options, "--backend", "triton"))
    assert launched.call_count >= 8
    assert actual["backend"].startswith("triton")
    assert actual["int8"]["text"] == expected["int8"]["text"]
    assert actual["int8"]["tokens"] == 3
    assert actual["int8"]["weight_bytes"] < actual["float"]["weight_bytes"] / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "", "--raw"], "the prompt has no tokens"),
        (["--max-new-tokens", "100"], "exceed the model's 64"),
        (["--device", "gpu"], "cannot use device 'gpu'"),
        (["--device", "meta"], "cannot use device 'meta'"),
        (["--device", "cuda:99"], "cannot use device 'cuda:99'"),
    ],
)
def test_a_mistake_is_one_line(model_folder, capsys, arguments, message):
    assert main(["generate", model_folder, *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_folder_without_a_model(tmp_path, capsys):
    assert main(["generate", str(tmp_path)]) == 1
    assert f"cannot load '{tmp_path}'" in capsys.readouterr().err


def test_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["generate"]) == 1
    assert "`hf` extra" in capsys.readouterr().err


def test_a_path_that_does_not_exist(capsys):
    assert main(["generate", "./missing"]) == 1
    assert "no such file or folder" in capsys.readouterr().err
