"""--revision and --trust-remote-code."""

import json
import shutil
import sys

import huggingface_hub
import pytest

from tritonq.cli import main

OWN_CODE = """
import transformers


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""

GENERATE = ["--prompt", "w5 w6", "--max-new-tokens", "4", "--eager", "--json"]


def output(capsys, *words):
    assert main(words) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def own_model(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(model_folder, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"]}
    own["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    yield str(folder)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.parametrize("words", [["generate"], ["bench"], ["report"], ["eval", "text"], ["convert", "out"]])
def test_a_models_own_code_does_not_run_unasked(own_model, capsys, words):
    before = set(sys.modules)
    assert main([words[0], own_model, *words[1:]]) == 1
    assert "pass --trust-remote-code" in capsys.readouterr().err
    assert not any(name.endswith(".own") for name in sys.modules.keys() - before)


@pytest.mark.parametrize("options", [[], ["--calibration", "self"]])
def test_a_model_with_its_own_code_converts_and_its_checkpoint_runs(own_model, tmp_path, capsys, options):
    out, trust = str(tmp_path / "int8"), "--trust-remote-code"
    assert output(capsys, "generate", own_model, trust, *GENERATE)["coverage"] == 1
    output(capsys, "convert", own_model, out, trust, "--json", *options)
    assert output(capsys, "eval", out, "--reference", own_model, trust, "--max-kl", "0.001", "--json")["passed"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache, offline. It gives a function that stores a folder there as a branch of some/model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--some--model"
    (repository / "refs").mkdir(parents=True)

    def store(folder, branch):
        commit = branch.encode().hex().ljust(40, "0")
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)

    return store


def test_every_file_comes_from_the_revision(hub, model_folder, tmp_path, capsys):
    """There is no main branch, so a file that is looked for there is missing."""
    hub(model_folder, "float")
    expected = output(capsys, "generate", model_folder, *GENERATE)["int8"]["text"]
    assert output(capsys, "generate", "some/model", "--revision", "float", *GENERATE)["int8"]["text"] == expected
    output(capsys, "convert", "some/model", str(tmp_path / "int8"), "--revision", "float", "--json")
    hub(tmp_path / "int8", "int8")
    (tmp_path / "text").write_text("w5 w6 w7 w8")
    words = "some/model", str(tmp_path / "text"), "--revision", "int8", "--reference", model_folder
    assert output(capsys, "eval", *words, "--json")["kl"] < 0.001
