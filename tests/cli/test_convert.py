import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import tritonq
from tests import models
from tritonq.cli import main
from tritonq.conversion import replacing

pytestmark = pytest.mark.filterwarnings("default::tritonq.TritonqWarning")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@torch.no_grad()
def test_block_by_block_it_gives_what_convert_does(tmp_path, monkeypatch, kind):
    (original := models.causal(kind, tie_word_embeddings=True, num_hidden_layers=3)).save_pretrained(tmp_path / "float")
    in_memory = []

    def count(*args, replace=replacing._replace):
        layers = args[0].model.layers
        in_memory.append(
            sum(
                any(own.dim() > 1 and own.numel() > 999 and not own.is_meta for own in block.parameters())
                for block in layers
            )
        )
        replace(*args)

    with monkeypatch.context() as patch:
        patch.setattr(replacing, "_replace", count)
        assert main(["convert", str(tmp_path / "float"), str(tmp_path / "int8")]) == 0
    assert set(in_memory) == {0}  # a float weight is fetched only within the call
    model, ids = tritonq.load(tmp_path / "int8"), models.tokens()
    assert torch.equal(model(ids).logits, tritonq.convert(original)(ids).logits)
    assert tritonq.report(model).fusions == tritonq.report(original).fusions
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {path.name for path in tmp_path.iterdir()} == {"float", "int8"}


def test_calibrated_for_servers_and_then_generate(model_folder, tmp_path, capsys):
    out = str(tmp_path / "out")
    assert (
        main(["convert", model_folder, out, "--calibration", "self", "--format", "compressed-tensors", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["coverage"] > 0.9
    assert json.loads(Path(out, "config.json").read_text())["quantization_config"]["format"] == "int-quantized"
    assert main(["convert", model_folder, out + "2"]) == 0
    assert main(["generate", out + "2", "--prompt", "w5", "--max-new-tokens", "2"]) == 0
    assert "tokens per second" in capsys.readouterr().out


def test_it_will_not_write_over_its_source(model_folder, capsys):
    assert main(["convert", model_folder, model_folder]) == 1
    assert "holds a float model" in capsys.readouterr().err


def test_a_model_with_a_reparametrized_layer(tmp_path, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.Wav2Vec2Config(conv_dim=[16] * 7, **sizes)
    transformers.Wav2Vec2Model(config).save_pretrained(tmp_path / "float")
    assert main(["convert", str(tmp_path / "float"), str(tmp_path / "int8")]) == 0
    assert re.search("^tritonq convert: warning: .*reparametrized", capsys.readouterr().err, re.MULTILINE)
    assert tritonq.load(tmp_path / "int8")(torch.randn(1, 4000)).last_hidden_state.isfinite().all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.MambaModel(transformers.MambaConfig(hidden_size=64, num_hidden_layers=2, vocab_size=96)),
        lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[64, 64], depths=[1, 1])),
    ],
    ids=["weights that are read directly", "norms to fold"],
)
def test_what_only_the_whole_model_shows_is_seen(tmp_path, build):
    (original := build().eval()).save_pretrained(tmp_path / "float")
    assert main(["convert", str(tmp_path / "float"), str(tmp_path / "int8")]) == 0
    actual, expected = tritonq.report(tritonq.load(tmp_path / "int8")), tritonq.report(tritonq.convert(original))
    assert actual.to_frame().reason.tolist() == expected.to_frame().reason.tolist()
    assert actual.fusions == expected.fusions


def test_text_calibrates_an_encoder_and_a_decoder(model_folder, tmp_path):
    models.t5().save_pretrained(model_folder)
    (tmp_path / "text").write_text("w3 w4 w5 " * 20)
    assert main(["convert", model_folder, str(tmp_path / "int8"), "--calibration", str(tmp_path / "text")]) == 0
    assert tritonq.report(tritonq.load(tmp_path / "int8")).to_frame().query("status == 'int8'").alpha.notna().all()


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("model/config.json/out", [], "config.json is a file"),
        ("out", ["--calibration", "self", "--min-sqnr", "99"], "nothing was saved"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(model_folder, tmp_path, capsys, out, options, message):
    assert main(["convert", model_folder, str(tmp_path / out), *options]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@torch.no_grad()
def test_layers_are_chosen_by_their_full_names(model_folder, tmp_path):
    flags = ["--include", "model.layers.0", "--exclude", "*.o_proj", "--embeddings"]
    assert main(["convert", model_folder, str(tmp_path / "int8"), *flags]) == 0
    expected, ids = transformers.AutoModelForCausalLM.from_pretrained(model_folder), models.tokens()
    tritonq.convert(expected, include="model.layers.0", exclude="*.o_proj", embeddings=True)
    assert torch.equal((model := tritonq.load(tmp_path / "int8"))(ids).logits, expected(ids).logits)
    assert (tritonq.report(model).to_frame().status == "int8").sum() == 8
