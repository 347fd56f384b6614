"""Folders that the last release wrote, with write_version_1.py."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import tritonq
from tests.checkpoint.test_native import edit
from tests.support import sqnr
from tritonq.checkpoint import header

pytestmark = pytest.mark.usefixtures("no_grad")

FOLDER = Path(__file__).parent / "version-1-transformers"
EXPECTED = safetensors.torch.load_file(FOLDER / "expected.safetensors")


@pytest.mark.parametrize("load", [tritonq.load, AutoModelForCausalLM.from_pretrained], ids=["load", "from_pretrained"])
@pytest.mark.parametrize("writer", ["save", "save_pretrained"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_opens_whole_and_saves_as_version_2(tmp_path, kind, writer, load):
    folder = shutil.copytree(FOLDER / f"{kind}-{writer}", tmp_path / "model")
    model, stored = load(folder), safetensors.torch.load_file(next(folder.glob("*.safetensors")))
    state = model.state_dict()
    assert all(torch.equal(state[name], own) for name, own in stored.items() if not name.startswith("_transient"))
    assert sqnr(model(EXPECTED["ids"]).logits, EXPECTED[kind]) > 45
    assert model.generation_config.max_new_tokens == 7
    assert tritonq.report(model).to_frame().query("status == 'int8'").sqnr.notna().any()
    tritonq.save(model, folder)
    assert len(list(folder.glob("*.safetensors"))) == len(list(folder.glob("*.index.json"))) == 1
    assert torch.equal(load(folder)(EXPECTED["ids"]).logits, model(EXPECTED["ids"]).logits)


def test_an_edit_of_its_config_holds(tmp_path):
    edit(shutil.copytree(FOLDER / "llama-save", tmp_path / "model") / "config.json", eos_token_id=9)
    assert tritonq.load(tmp_path / "model").config.eos_token_id == 9


def test_both_versions_describe_their_layers_alike(tmp_path):
    old = AutoModelForCausalLM.from_pretrained(FOLDER / "mixtral-save")
    tritonq.save(old, tmp_path)
    first, second = (
        header.layers_in(vars(model.config.quantization_config))
        for model in (old, AutoModelForCausalLM.from_pretrained(tmp_path))
    )
    assert first["model.layers.0.mlp.experts.down_proj"]["kind"] == "experts"
    assert {name: entry | {"rotation": 64} for name, entry in first.items()} == second
