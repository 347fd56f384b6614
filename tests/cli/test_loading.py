"""What each command does with a model that is int8 already, or of another kind than it takes."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import tritonq
from tests import models
from tritonq.cli import loading, main
from tritonq.core.config import FORMATS


@pytest.fixture(params=FORMATS)
def int8_folder(request, model_folder, tmp_path, capsys):
    assert main(["convert", model_folder, str(tmp_path / "int8"), "--format", request.param]) == 0
    capsys.readouterr()
    return str(tmp_path / "int8")


def test_generate_runs_it_on_our_back_end(int8_folder, capsys):
    assert main(["generate", int8_folder, "--prompt", "w5", "--max-new-tokens", "2", "--eager", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["coverage"] > 0.9
    assert facts["float"] is None


def test_from_the_hub_and_cast_it_keeps_its_rotary_table(int8_folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"some/name": int8_folder}[name])
    model = loading.load_int8("some/name", loading.load_config(int8_folder), torch.bfloat16)
    assert model(models.tokens()).logits.dtype == torch.bfloat16
    assert torch.equal(model.model.rotary_emb.inv_freq, models.llama().model.rotary_emb.inv_freq)
    assert tritonq.report(model).coverage > 0.9


@pytest.mark.parametrize(
    "words", [["bench", "--embeddings"], ["eval", "text"], ["convert", "out", "--calibration", "self"]]
)
def test_it_is_never_taken_for_the_float_model(int8_folder, capsys, words):
    assert main([words[0], int8_folder, *words[1:]]) == 1
    assert "is converted already" in capsys.readouterr().err


def test_another_kind_of_quantization_is_refused_by_name(model_folder, capsys):
    config = Path(model_folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    assert main(["generate", model_folder]) == 1
    assert "quantized by 'awq'" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["generate"], ["bench"], ["eval", "text"]])
def test_a_model_that_is_not_causal(tmp_path, capsys, words):
    models.t5().config.save_pretrained(tmp_path)
    assert main([words[0], str(tmp_path), *words[1:]]) == 1
    assert "takes a causal language model" in capsys.readouterr().err


@pytest.mark.parametrize("words", [[], ["generate", "--backend", "cuda"], ["eval"]])
def test_bad_usage_is_one_line(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


def test_an_int8_model_without_a_head(tmp_path, capsys):
    tritonq.save(tritonq.convert(models.llama().model), tmp_path)
    assert main(["generate", str(tmp_path)]) == 1
    assert "LlamaModel, which has no head" in capsys.readouterr().err


def test_a_sentence_embedder_gets_no_head_that_its_config_names_and_its_files_lack(tmp_path):
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    assert loading.model_class(loading.load_config(str(tmp_path))) is transformers.BertForMaskedLM
    steps = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    assert loading.model_class(loading.load_config(str(tmp_path))) is transformers.BertModel
