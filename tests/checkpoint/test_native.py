import copy
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import tritonq
from tests import models
from tests.support import ROOT, run_python
from tritonq import TritonqError
from tritonq.checkpoint import draft

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Zoo(nn.Module):
    """Every kind of layer, a BatchNorm, a chain, a layer under two names, and modules that `convert` does not make."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.sound, self.attention = nn.Conv1d(8, 8, 2), nn.MultiheadAttention(8, 2, add_bias_kv=True)
        self.norm, self.first, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.again, self.codes = self.first, tritonq.nn.ELU(0.02, 3)
        self.register_buffer("offset", torch.randn(8), persistent=False)
        self.image[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.sound(self.image(x).flatten(2)).mT
        h = self.norm(self.attention(x, x, x)[0] + x)
        return self.codes(tritonq.QTensor.quantize(self.again(h) * self.second(h) + self.offset, 0.03)).dequantize()


def zoo(**options):
    x = torch.randn(3, 4, 5, 5)
    return tritonq.convert(Zoo().eval(), calibration=[x], **options), x


def saved(model, folder):
    tritonq.save(model, folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def same_report(one, other):
    ours, theirs = tritonq.report(one), tritonq.report(other)
    return ours.to_frame().equals(theirs.to_frame()) and ours.fusions == theirs.fusions


@pytest.mark.parametrize("options", [{}, {"activations": "static"}, {"fuse": False, "rotate": False}], ids=str)
@pytest.mark.parametrize("into", ["float", "meta", "converted"])
def test_every_kind_of_layer_comes_back(tmp_path, options, into):
    model, x = zoo(**options)
    with torch.device("meta" if into == "meta" else "cpu"):
        target = Zoo().eval()
    target.codes.scale = 5
    if into != "meta":
        target.offset = model.offset
    if into == "converted":
        tritonq.convert(target, example_inputs=x, fuse=options.get("fuse", True))
    assert tritonq.load(saved(model, tmp_path), target) is target
    assert torch.equal(target(x), model(x))
    assert target.again is target.first
    assert same_report(target, model)


def test_a_version_1_checkpoint():
    with torch.device("meta"):
        model = Zoo().eval()
    expected = safetensors.torch.load_file(VERSION_1 / "expected.safetensors")
    assert (tritonq.load(VERSION_1, model)(expected["input"]) - expected["output"]).abs().max() < 0.05
    assert "batch_norm+activation+chain" in set(tritonq.report(model).to_frame().fusions)


CASES = {
    "llama": lambda: models.causal("llama", tie_word_embeddings=True).bfloat16(),
    "gpt2": models.gpt2,
    "mixtral": lambda: models.causal("mixtral"),
    "gpt_oss": lambda: models.causal("gpt_oss"),
}


def test_transformers_models_load_from_their_folder_alone_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SHARD_BYTES", 60_000)
    ids, expected = models.tokens(), {}
    for name, build in CASES.items():
        model = tritonq.convert(build(), calibration=[ids], activations="static")
        model.generation_config.max_new_tokens = 7
        tritonq.save(model, tmp_path / name)
        model.save_pretrained(tmp_path / f"{name}, by transformers")
        expected[name] = model(ids).logits
    assert len(list((tmp_path / "llama").glob("*.safetensors"))) > 1
    torch.save((ids, expected), tmp_path / "expected")
    script = f"""
        import sys, torch, tritonq
        assert "transformers" not in sys.modules
        import transformers
        ids, expected = torch.load("{tmp_path}/expected")
        torch.set_grad_enabled(False)
        for name, logits in expected.items():
            for folder in (f"{tmp_path}/{{name}}", f"{tmp_path}/{{name}}, by transformers"):
                for load in (tritonq.load, transformers.AutoModelForCausalLM.from_pretrained):
                    model = load(folder)
                    # Only our own files hold the rotary table, which the cast to bf16 has rounded.
                    exact = name != "llama" or (load is tritonq.load and "," not in folder)
                    torch.testing.assert_close(model(ids).logits, logits, rtol=0, atol=0 if exact else 0.03, msg=folder)
                    assert tritonq.report(model).fusions or transformers.__version__.startswith("5.0.")
                    assert model.generation_config.max_new_tokens == 7
                    assert name != "llama" or model.lm_head.weight is model.model.embed_tokens.weight
        print("same")
    """
    assert run_python(script).strip() == "same"


def test_a_converted_head_and_a_model_that_is_given(tmp_path):
    model, ids = tritonq.convert(models.llama(tie_word_embeddings=True), include="*"), models.tokens()
    saved(model, tmp_path)
    with torch.device("meta"):
        skeleton = models.llama(tie_word_embeddings=True)
    for loaded in (tritonq.load(tmp_path, skeleton), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_the_file_is_the_same_on_every_back_end(device, tmp_path):
    model = models.mlp()
    with tritonq.use_backend("reference"):
        expected = saved(tritonq.convert(copy.deepcopy(model)), tmp_path / "expected")
    actual = saved(tritonq.convert(model.to(device)), tmp_path / "actual")
    assert next(actual.glob("*.safetensors")).read_bytes() == next(expected.glob("*.safetensors")).read_bytes()
    assert tritonq.load(actual, models.mlp().to(device))[0].codes.device == device


def assert_refused(folder, model, message):
    before, kinds = copy.deepcopy(model.state_dict()), [type(module) for module in model.modules()]
    with pytest.raises(TritonqError, match=message):
        tritonq.load(folder, model)
    assert [type(module) for module in model.modules()] == kinds
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_hidden_layers": 1}, "it has the module 'model.layers.1"),
        ({"num_hidden_layers": 3}, r"it lacks model\.layers\.2"),
        ({"intermediate_size": 150}, r"is \[160, 64\] there and \[150, 64\] here"),
        ({"tie_word_embeddings": True}, "the model ties"),
    ],
)
def test_another_architecture_is_refused(tmp_path, options, message):
    assert_refused(saved(tritonq.convert(models.llama()), tmp_path), models.llama(**options), message)


def test_a_width_that_pads_to_the_same_codes_is_refused(tmp_path):
    assert_refused(saved(tritonq.convert(nn.Linear(48, 8)), tmp_path), nn.Linear(50, 8), r"is \[8, 48\] there")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_how_the_json_is_saved_changes_nothing(tmp_path, encoding):
    model, ids = tritonq.convert(models.llama()), models.tokens()
    for path in saved(model, tmp_path).glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_text()), indent="\t").replace("\n", "\r\n").encode(encoding))
    assert torch.equal(tritonq.load(tmp_path)(ids).logits, model(ids).logits)


def test_saving_again_replaces_only_its_own_files(tmp_path):
    (saved(tritonq.convert(models.llama()), tmp_path) / "model.safetensors").write_text("mine")
    first = set(tmp_path.iterdir())
    second = set(saved(model := tritonq.convert(models.llama()), tmp_path).iterdir())
    assert len(first) == len(second)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    assert torch.equal(tritonq.load(tmp_path).lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("failing", ["tensors", "json"])
def test_a_full_disk_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, failing):
    before = {path: path.read_bytes() for path in saved(tritonq.convert(models.llama()), tmp_path).iterdir()}

    def full(*args, **_):
        next(arg for arg in args if isinstance(arg, Path)).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(*((safetensors.torch, "save_file") if failing == "tensors" else (Path, "write_text")), full)
    with pytest.raises(TritonqError, match="No space left"):
        tritonq.save(tritonq.convert(models.llama()), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_kill_leaves_the_earlier_checkpoint(tmp_path):
    saved(model := tritonq.convert(nn.Linear(8, 8)), tmp_path)
    script = "import os, pathlib, sys, torch, tritonq; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9); "
    script += "tritonq.save(tritonq.convert(torch.nn.Linear(8, 8)), sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=False).returncode == -signal.SIGKILL
    assert torch.equal(tritonq.load(tmp_path, nn.Linear(8, 8)).codes, model.codes)


def test_what_cannot_be_saved(tmp_path):
    model = models.llama()
    model.save_pretrained(tmp_path)
    for arguments, message in [((tmp_path / "new",), "no int8 layer"), ((tmp_path, "gguf"), "unknown format 'gguf'")]:
        with pytest.raises(TritonqError, match=message):
            tritonq.save(model, *arguments)
    with pytest.raises(TritonqError, match="holds a float model"):
        tritonq.save(tritonq.convert(model), tmp_path)
    with pytest.raises(TritonqError, match="for a float model, use tritonq"):
        tritonq.load(tmp_path)
    with pytest.raises(TritonqError, match="pass the model to load into"):
        tritonq.load(saved(tritonq.convert(models.mlp()), tmp_path / "mlp"))


def test_save_pretrained_leaves_a_float_model_with_the_same_config_alone(tmp_path):
    original = models.llama()
    model = tritonq.convert(type(original)(original.config))
    model.save_pretrained(tmp_path)
    assert not hasattr(original.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config


@pytest.mark.parametrize(
    ("path", "device", "message"),
    [(None, None, "not NoneType"), (".", "gpu", "cannot use device 'gpu'"), (".", "cuda:99", "cannot use device")],
)
def test_a_bad_path_or_device_is_named(path, device, message):
    with pytest.raises(tritonq.TritonqError, match=message):
        tritonq.load(path, device=device)
