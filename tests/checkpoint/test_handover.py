"""Another program runs a folder correctly or stops, and the folder has all that its model needs."""

import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonq
from tests import models
from tests.checkpoint.test_native import edit, saved
from tests.support import run_python
from tritonq import TritonqError, TritonqWarning
from tritonq.checkpoint import header

pytestmark = pytest.mark.usefixtures("no_grad")


def tokenizer(template="{{ messages[0].content }}"):
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(models.VOCABULARY)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w1", chat_template=template)


def source(folder, template="{{ messages[0].content }}"):
    """A converted model that was loaded from a folder."""
    models.llama().save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    (folder / "LICENSE").write_text("Be kind.")
    return tritonq.convert(AutoModelForCausalLM.from_pretrained(folder))


def test_transformers_without_tritonq_stops(tmp_path):
    cases = {
        "llama": tritonq.convert(models.llama()),
        "gpt2": tritonq.convert(models.gpt2()),
        "experts": tritonq.convert(models.causal("mixtral"), include="*.experts"),
        "renamed": tritonq.convert(models.causal("gpt_neox"), include="*.0.mlp.dense_h_to_4h"),
    }
    for name, model in cases.items():
        tritonq.save(model, tmp_path / "save" / name)
        model.save_pretrained(tmp_path / "save_pretrained" / name)
        config = json.loads((saved(model, tmp_path / "edited" / name) / "config.json").read_text())
        del config["quantization_config"], config["transformers_weights"]  # as transformers' warning suggests
        (tmp_path / "edited" / name / "config.json").write_text(json.dumps(config))
    assert "import tritonq" in (tmp_path / "save_pretrained" / "llama" / "config.json").read_text()
    script = f"""
        import pathlib, sys, pytest, transformers
        for folder in pathlib.Path("{tmp_path}").glob("*/*"):
            is_told = folder.parent.name == "save"
            for auto in (transformers.AutoModelForCausalLM, transformers.AutoModel):
                with pytest.raises((ValueError, RuntimeError), match="import tritonq" if is_told else "mismatched"):
                    auto.from_pretrained(folder, ignore_mismatched_sizes=is_told)
            print("stopped")
        assert "tritonq" not in sys.modules
    """
    assert run_python(script).count("stopped") == 3 * len(cases)


def test_from_pretrained_reports_nothing_missing_or_unexpected(tmp_path):
    saved(tritonq.convert(models.causal("mixtral", tie_word_embeddings=True)), tmp_path)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values())


def test_the_folder_is_complete(tmp_path):
    folder = saved(source(tmp_path / "float"), tmp_path / "int8")
    again = saved(tritonq.load(folder), tmp_path / "again")
    for each in (folder, again):
        messages = [{"role": "user", "content": "w5 w7"}]
        assert AutoTokenizer.from_pretrained(each).apply_chat_template(messages)["input_ids"] == [5, 7]
        assert (each / "LICENSE").read_text() == "Be kind."
    card = (folder / "README.md").read_text()
    assert "import tritonq" in card
    assert "| `model.layers.*.mlp.up_proj` | 2 | int8, " in card
    assert "| `lm_head` | 1 | float: output head" in card
    assert str(tmp_path) not in "".join(path.read_text("latin-1") for path in folder.iterdir())


def test_the_config_is_short_whatever_the_depth(tmp_path):
    for depth in (2, 12):
        saved(tritonq.convert(models.llama(num_hidden_layers=depth)), tmp_path / str(depth))
    lengths = {len((tmp_path / name / "config.json").read_text().splitlines()) for name in ("2", "12")}
    assert len(lengths) == 1
    assert lengths.pop() < 100


@settings(max_examples=200)
@given(st.sets(st.lists(st.sampled_from(["a", "b", "0", "1", "2", "10", "07"]), min_size=1, max_size=4).map(".".join)))
def test_patterns_stand_for_just_their_names(names):
    assert sorted(header.unfolded(header.folded(names))) == sorted(names)


def test_edits_of_the_configs_hold(tmp_path):
    model, ids = tritonq.convert(models.llama(initializer_range=0.2)), models.tokens()
    rope = {"rope_type": "default", "rope_theta": 7.0}
    edit(saved(model, tmp_path) / "config.json", eos_token_id=9, rope_parameters=rope)
    edit(tmp_path / "generation_config.json", eos_token_id=11)
    ours, theirs = tritonq.load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (ours.config.eos_token_id, ours.generation_config.eos_token_id) == (9, 11)
    assert torch.equal(ours(ids).logits, theirs(ids).logits)
    assert not torch.allclose(ours(ids).logits, model(ids).logits, atol=0.1)
    edit(tmp_path / "config.json", dtype="bfloat16")
    assert torch.equal(tritonq.load(tmp_path)(ids).logits, AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits)


def test_a_model_that_its_config_does_not_describe_is_saved_without_one(tmp_path):
    def build():
        model = models.llama()
        model.lm_head = nn.Sequential(nn.Linear(64, 5))
        return model

    with pytest.warns(TritonqWarning, match=r"not the model that its config describes.*lm_head"):
        saved(model := tritonq.convert(build()), tmp_path)
    assert not (tmp_path / "config.json").exists()
    assert torch.equal(tritonq.load(tmp_path, build())(ids := models.tokens()).logits, model(ids).logits)


def test_the_tensors_load_as_a_state_dict(tmp_path):
    (model := tritonq.convert(models.causal("gpt_oss"))).save_pretrained(tmp_path)
    other, state = (
        tritonq.convert(models.causal("gpt_oss")),
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
    )
    other.load_state_dict(state)
    assert torch.equal(other(ids := models.tokens()).logits, model(ids).logits)


REMOTE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_the_code_of_a_remote_model_goes_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    source(tmp_path / "float")
    (tmp_path / "float" / "own.py").write_text(REMOTE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit(tmp_path / "float" / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    model = tritonq.convert(AutoModelForCausalLM.from_pretrained(tmp_path / "float", trust_remote_code=True))
    loaded = AutoModelForCausalLM.from_pretrained(saved(model, tmp_path / "int8"), trust_remote_code=True)
    assert torch.equal(loaded(ids := models.tokens()).logits, model(ids).logits)
    with pytest.raises(TritonqError, match="transformers has no model 'OwnModel'"):
        tritonq.load(tmp_path / "int8")
