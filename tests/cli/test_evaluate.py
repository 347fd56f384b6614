import argparse
import json
import math
import shutil

import pytest
import torch
import transformers

import tritonq
from tests import models
from tritonq.calibration.batches import tensors_in
from tritonq.calibration.files import read_text
from tritonq.calibration.inputs import model_inputs
from tritonq.cli import main
from tritonq.cli.arguments import calibration_options
from tritonq.cli.evaluate import add_arguments

TEXT = "\n".join(" ".join(f"w{(7 * line + word**2) % 90}" for word in range(10)) for line in range(10)) + " é\n"


@pytest.fixture
def evaluate(model_folder, tmp_path, capsys):
    def run(content, *options):
        (tmp_path / "text").write_bytes(content)
        code = main(["eval", model_folder, str(tmp_path / "text"), "--device", "cpu", *options])
        out, err = capsys.readouterr()
        return out if code == 0 else f"exit {code}: {err.splitlines()[-1]}"

    return run


@torch.no_grad()
def test_the_figures_weigh_every_token_alike(evaluate, model_folder):
    figures = json.loads(evaluate(TEXT.encode(), "--json"))
    original, model = (transformers.AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    windows = transformers.AutoTokenizer.from_pretrained(model_folder)(TEXT, return_tensors="pt").input_ids.split(64, 1)
    tokens = sum(ids.numel() for ids in windows)
    tritonq.convert(model)
    for name, each in (("perplexity", model), ("float_perplexity", original)):
        loss = sum(each(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows) / (tokens - 2)
        assert figures[name] == pytest.approx(math.exp(loss), rel=1e-5)
    ours, theirs = (torch.cat([each(ids).logits[0] for ids in windows]).double() for each in (model, original))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=each) for each in (theirs, ours)))
    assert figures["kl"] == pytest.approx(float(kl.mean()), rel=0.05)
    assert figures["kl_p999"] == pytest.approx(float(kl.quantile(0.999)), abs=5e-7)  # one step of an fp32 log
    assert figures["top1"] == pytest.approx(float((ours.argmax(1) == theirs.argmax(1)).float().mean()))
    assert figures["tokens"] == tokens < 128


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(tmp_path / "text", 9999) == TEXT.rstrip()
    assert read_text(tmp_path / "text", 50) == TEXT[:50].rstrip()


def test_another_encoding_can_be_named(evaluate):
    assert evaluate(TEXT.encode("cp1252"), "--encoding", "cp1252") == evaluate(TEXT.encode())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "too short"),
        (b"\xef\xbb\xbfw5\r\n", [], "too short"),
        (TEXT.encode("cp1252"), [], "not utf-8 text; name its encoding with --encoding"),
        (b"w5 w6\0\0w7", [], "it has NUL characters"),
        (TEXT.encode(), ["--encoding", "morse"], "'morse' is not a text encoding"),
        (TEXT.encode(), ["--calibration", "missing.txt"], "cannot read missing.txt: No such file"),
        (TEXT.encode(), ["--length", "65"], "exceed the model's 64"),
        (TEXT.encode(), ["--activations", "static"], "needs `calibration`"),
    ],
)
def test_a_mistake_is_one_line(evaluate, content, options, message):
    result = evaluate(content, *options)
    assert result.startswith("exit 1: tritonq eval: error:")
    assert message in result


@pytest.mark.parametrize("calibration", ["self", "text"])
def test_it_calibrates_and_shows_each_layers_error(evaluate, tmp_path, monkeypatch, calibration):
    monkeypatch.chdir(tmp_path)
    out = evaluate(TEXT.encode(), "--calibration", calibration, "--activations", "static")
    assert all(part in out for part in ("SQNR", "static", "perplexity", "KL from float", "same top token"))


@pytest.fixture
def checkpoint(model_folder, tmp_path, capsys):
    assert main(["convert", model_folder, str(tmp_path / "int8")]) == 0
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    capsys.readouterr()
    return str(tmp_path / "int8")


def test_a_checkpoint_scores_as_the_model_that_was_saved(checkpoint, model_folder, tmp_path, capsys):
    def figures(*words):
        assert main(["eval", *words, "--json"]) == 0
        return {key: value for key, value in json.loads(capsys.readouterr().out).items() if type(value) is float}

    text = str(tmp_path / "text")
    saved = figures(checkpoint, text, "--reference", model_folder)
    assert saved == pytest.approx(figures(model_folder, text), rel=1e-3)
    assert saved["kl"] > 0


def test_a_limit_sets_the_exit_code(checkpoint, model_folder, capsys):
    def result(*options):
        code = main(["eval", checkpoint, "--reference", model_folder, "--json", *options])
        out, err = capsys.readouterr()
        return code, json.loads(out), err

    _, figures, _ = result()
    assert figures["tokens"] == 16 * 64  # of the float model's own text
    for flag, key in (("--max-kl", "kl"), ("--max-kl-p999", "kl_p999")):
        code, passing, _ = result(flag, str(figures[key] * 1.01))
        assert (code, passing["passed"]) == (0, True)
        code, failing, err = result(flag, str(figures[key] * 0.99))
        assert (code, failing["passed"]) == (3, False)
        assert "is over its limit" in err


def test_nan_is_over_any_limit(checkpoint, model_folder, tmp_path):
    broken = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    broken.model.norm.weight.data[0] = math.nan
    broken.save_pretrained(shutil.copytree(model_folder, tmp_path / "broken"))
    words = [checkpoint, str(tmp_path / "text"), "--reference", str(tmp_path / "broken"), "--max-kl", "1000"]
    assert main(["eval", *words]) == 3


def test_the_reference_must_be_the_checkpoints_float_original(checkpoint, model_folder, tmp_path, capsys):
    models.llama(vocab_size=50).save_pretrained(other := tmp_path / "other")
    for words, message in (
        ([checkpoint, "--reference", checkpoint], "is converted already; name the float model"),
        ([model_folder, "--reference", model_folder], "leave out --reference"),
        ([checkpoint, "--reference", str(other)], "a vocabulary of 50 tokens, not 96"),
        ([checkpoint, "--reference", model_folder, "--calibration", "self"], "--calibration is for a float model"),
    ):
        assert main(["eval", *words]) == 1
        assert message in capsys.readouterr().err


def test_layers_can_be_picked_by_pattern(evaluate):
    out = evaluate(TEXT.encode(), "--include", "*.mlp", "lm_head", "--exclude", "*.up_proj", "--exclude", "*.0.*")
    assert "3 of 15 layers" in out


def test_json_lines_score_as_the_text_that_they_hold(model_folder, tmp_path, capsys):
    def result(lines, end="\n"):
        (path := tmp_path / "data.jsonl").write_text(end.join(lines), encoding="utf-8", newline="")
        code = main(["eval", model_folder, str(path), "--calibration", str(path), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if code == 0 else err.splitlines()[-1]

    turns = [("w5 w6 w7", "w8 w9"), ("w30", "w40 w41 w42 w43")]
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in turns]
    expected = result([json.dumps(f"w1 {ask} w1 {reply}") for ask, reply in turns])
    assert expected["tokens"] == 14
    first, second = (json.dumps({"messages": chat}) for chat in chats)
    assert result([first, second]) == result(["\ufeff" + first, "", second, ""], "\r\n") == expected
    assert "line 2 of" in result([first, second[:-1]])
    assert "has the token id 96, and the model only 96 tokens" in result(['{"input_ids": [5, 96]}'])


def test_named_columns_are_scored_and_calibrated_on(evaluate, model_folder, tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text('ask,said\nw5 w6,"w7\nw8"\n')
    words = ["eval", model_folder, str(path), "--calibration", str(path), "--json"]
    assert main(words) == 1
    assert "its fields are ['ask', 'said']" in capsys.readouterr().err
    assert main([*words, "--text-fields", "ask", "said"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures == json.loads(evaluate(b"w5 w6 w7 w8", "--calibration", str(tmp_path / "text"), "--json"))


@pytest.mark.parametrize("windows", [32, 40])
def test_every_window_that_is_asked_for_is_calibrated_on(model_folder, tmp_path, windows):
    (path := tmp_path / "long.txt").write_text("w5 " * 3000)
    model, parser = transformers.AutoModelForCausalLM.from_pretrained(model_folder), argparse.ArgumentParser()
    add_arguments(parser)
    args = parser.parse_args([model_folder, "text", "--calibration", str(path), "--windows", str(windows)])
    batches = model_inputs(model, calibration_options(args, model.config)["calibration"])
    assert sum(tensors_in(batch)[0].numel() for batch in batches) == windows * 64
