"""`convert` and `report` on diffusers' folders."""

import json

import diffusers
import pytest
import torch

import tritonq
from tests import denoisers
from tritonq.cli import main


@pytest.fixture
def folder(tmp_path):
    denoisers.pipeline(denoisers.flux()).save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def test_a_model_keeps_its_dtype(tmp_path, capsys):
    (original := denoisers.flux().bfloat16()).save_pretrained(tmp_path / "float", max_shard_size="100KB")
    assert (
        main(["convert", str(tmp_path / "float"), str(tmp_path / "int8"), "--exclude", "proj_out", "--no-smooth"]) == 0
    )
    tritonq.convert(original, exclude="proj_out", smooth=False)
    assert torch.equal(denoisers.output(tritonq.load(tmp_path / "int8")), denoisers.output(original))
    capsys.readouterr()
    assert main(["report", str(tmp_path / "int8"), "--device", "cpu"]) == 0
    assert capsys.readouterr().out == f"{tritonq.report(original)}\n"


def test_a_pipeline_gets_an_int8_denoiser(folder, tmp_path, capsys):
    (folder / "LICENSE.md").write_text("terms")
    assert main(["convert", str(folder), str(tmp_path / "int8"), "--no-smooth", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["components"] == {"transformer": {"coverage": 1}}
    assert {path.name for path in tmp_path.iterdir()} == {"float", "int8"}
    assert (tmp_path / "int8" / "LICENSE.md").read_text() == "terms"
    absent = dict.fromkeys(("vae", "tokenizer", "text_encoder_2", "tokenizer_2"))
    expected, actual = (diffusers.FluxPipeline.from_pretrained(path, **absent) for path in (folder, tmp_path / "int8"))
    tritonq.convert(expected.transformer, smooth=False)
    assert torch.equal(denoisers.latents(actual), denoisers.latents(expected))
    assert main(["report", str(tmp_path / "int8"), "--device", "cpu"]) == 0
    assert capsys.readouterr().out == f"transformer:\n{tritonq.report(expected.transformer)}\n"


MISTAKES = {
    "is not empty": "convert float float",
    "lies within a component": "convert float float/scheduler/out",
    "holds a float model": "convert float/transformer float/transformer",
    "--calibration is for models from transformers": "convert float out --calibration self",
    "--format is for models from transformers": "convert float/transformer out --format compressed-tensors",
    "matches no layer": "convert float out --include nothing",
    "is a float model": "report float",
    "only `convert` and `report`": "generate float",
    "transformer is from diffusers": "generate float/transformer",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_one_line_and_writes_nothing(folder, tmp_path, capsys, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    assert main(MISTAKES[message].split()) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert set(tmp_path.rglob("*")) == before
