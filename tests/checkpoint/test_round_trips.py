"""What `save` and `save_pretrained` write, `load` and `from_pretrained` read. See also tests/tools/sweep.py."""

import threading

import peft
import pytest
import torch
import transformers
from torch import nn

import tritonq
from tests import models
from tests.tools import sweep
from tritonq.checkpoint import shards

pytestmark = pytest.mark.usefixtures("no_grad")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def untied_t5():
    """As flan-t5 is: its config says that the head is tied."""
    model = models.t5()
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    return tritonq.convert(model), {"input_ids": models.tokens(), "decoder_input_ids": models.tokens()}


def tied_by_hand():
    model = models.llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    return tritonq.convert(model), {"input_ids": models.tokens()}


def mamba2():
    """Its config holds infinity."""
    config = transformers.Mamba2Config(vocab_size=96, num_heads=8, head_dim=16, n_groups=1, chunk_size=8, **SIZES)
    return tritonq.convert(transformers.Mamba2ForCausalLM(config).eval()), {"input_ids": models.tokens()}


def siglip():
    """It has an nn.MultiheadAttention."""
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=8, patch_size=4, **SIZES))
    return tritonq.convert(model.eval()), {"pixel_values": torch.randn(2, 3, 8, 8)}


def lora():
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


def unloaded():
    return tritonq.convert(peft.get_peft_model(models.llama(), lora())).unload(), {"input_ids": models.tokens()}


def with_adapters():
    model = tritonq.convert(models.llama())
    for name in ("first", "second"):
        model.add_adapter(lora(), name)
    model.set_adapter("first")
    return model.eval(), {"input_ids": models.tokens()}


@pytest.mark.parametrize("build", [untied_t5, tied_by_hand, mamba2, siglip, unloaded, with_adapters])
def test_every_reader_reads_every_writer(tmp_path, build):
    model, inputs = build()
    expected = [own for own in model(**inputs).values() if isinstance(own, torch.Tensor)]
    tritonq.save(model, tmp_path / "save")
    if build is not with_adapters:  # transformers saves the adapter alone
        model.save_pretrained(tmp_path / "save_pretrained")
    for folder in tmp_path.iterdir():
        for load in (tritonq.load, type(model).from_pretrained):
            actual = [own for own in load(folder)(**inputs).values() if isinstance(own, torch.Tensor)]
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_model_that_holds_what_cannot_be_copied_can_be_loaded_into(tmp_path):
    tritonq.save(model := tritonq.convert(models.mlp()), tmp_path)
    target = models.mlp()
    with torch.enable_grad():
        target.last, target[1].seen = target(x := torch.randn(2, 48)), {"x": [target[0](x)]}
    target.lock = threading.Lock()
    assert torch.equal(tritonq.load(tmp_path, target)(x), model(x))


def test_the_sweep_passes_sound_round_trips_and_fails_a_lossy_one(monkeypatch, capsys):
    assert sweep.main(["--round-trips", "gpt_neox", "mt5", "vit"]) == 0
    assert "3 same" in capsys.readouterr().out
    monkeypatch.setattr(shards, "guard_ranks", lambda structure: {})
    assert sweep.main(["--round-trips", "gpt_neox"]) == 1
    assert "it loads as a float model" in capsys.readouterr().out


def test_the_base_of_a_loaded_model_can_be_saved_alone(tmp_path):
    tritonq.save(tritonq.convert(models.llama()), tmp_path / "whole")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole").model
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(tritonq.load(tmp_path / "base")(ids := models.tokens())[0], base(ids)[0])
