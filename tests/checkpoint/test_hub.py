"""Models from the hub, through its real client and cache. The hub is a mock, and lists files that nobody fetches."""

import hashlib
import re
import shutil
from urllib.parse import unquote

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonq
from tests.checkpoint.test_commit import contents
from tests.checkpoint.test_handover import source
from tests.checkpoint.test_native import saved
from tests.checkpoint.test_ownership import template_in
from tritonq import TritonqError, TritonqWarning
from tritonq.cli import main
from tritonq.introspect import tokens

GATED = "Access to this model is restricted. You must be authenticated to access it."


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub:
    def __init__(self, home):
        self.branches = {}  # the files of each, by its repository and its name
        self.fetched, self.is_gated = [], False
        for branch in home.glob("*/*"):
            self.branches[f"owner/{branch.parent.name}", branch.name] = contents(branch)

    def answer(self, request):
        if constants.HF_HUB_OFFLINE:
            raise huggingface_hub.errors.OfflineModeIsEnabled("offline mode is enabled")
        if self.is_gated:
            return httpx.Response(401, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": GATED})
        route = r"(?:/api/models)?/(owner/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, unquote(request.url.path))):
            return httpx.Response(404)
        name, action, revision, path = match.groups()
        for (repository, branch), files in self.branches.items():
            commit = sha(repr(files).encode())
            if repository == name and (revision or "main") in (branch, commit):
                break
        else:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if action == "tree":
            listed = [own for own in files if own.startswith(path)]
            rows = [{"type": "file", "path": own, "size": len(files[own]), "oid": sha(files[own])} for own in listed]
            return httpx.Response(200 if rows else 404, json=rows or {}, headers={"X-Error-Code": "EntryNotFound"})
        if action != "resolve":
            return httpx.Response(200, json={"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]})
        if path not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if request.method == "GET":
            self.fetched.append(path)
        return httpx.Response(200, content=files[path], headers={"X-Repo-Commit": commit, "ETag": sha(files[path])})


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    """Each tokenizer's chat template says where it lies."""
    home = tmp_path_factory.mktemp("hub")
    for place in ("main", "v1", "main/small"):
        model = source(home / "float" / place, place)
    saved(model, home / "int8" / "main")
    for folder in home.glob("*/main"):
        (folder / "onnx").mkdir()
        for name in ("NOTICE", "vocab.txt", "onnx/preprocessor_config.json", "original.safetensors"):
            (folder / name).write_text("{}")
    return home, model


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    mock = Hub(repositories[0])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock.answer)))
    yield mock
    huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)


@pytest.fixture(params=["offline", "gated"])
def cut_off(request, hub, monkeypatch):
    target = (constants, "HF_HUB_OFFLINE") if request.param == "offline" else (hub, "is_gated")
    return lambda: monkeypatch.setattr(*target, True)


def float_model(**options):
    return AutoModelForCausalLM.from_pretrained("owner/float", **options)


@pytest.mark.parametrize(
    ("options", "place"), [({}, "main"), ({"revision": "v1"}, "v1"), ({"subfolder": "small"}, "main/small")]
)
def test_the_tokenizer_is_of_the_revision_and_the_subfolder(hub, tmp_path, options, place):
    AutoTokenizer.from_pretrained("owner/float")
    model = tritonq.convert(float_model(**options))
    assert tokens.find_tokenizer(model, None).chat_template == place
    assert template_in(saved(model, tmp_path / "int8")) == place
    assert (tmp_path / "int8" / "LICENSE").exists()
    assert "original.safetensors" not in hub.fetched


def test_converting_while_loading_calibrates_with_that_tokenizer_too(hub, tmp_path, monkeypatch):
    used, load = [], AutoTokenizer.from_pretrained
    float_model()
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *a, **k: used.append(load(*a, **k)) or used[-1])
    config = tritonq.TritonqConfig(calibration=["w5 w6 w7 w8"])
    float_model(revision="v1", cache_dir=tmp_path / "elsewhere", quantization_config=config)
    assert {own.chat_template for own in used} == {"v1"}


def test_a_branch_that_moves_on_does_not_change_the_tokenizer(hub, tmp_path):
    model = tritonq.convert(float_model())
    hub.branches["owner/float", "earlier"] = hub.branches["owner/float", "main"]
    hub.branches["owner/float", "main"] = hub.branches["owner/float", "v1"]
    assert template_in(saved(model, tmp_path / "int8")) == "main"


def test_what_is_cached_is_used(hub, cut_off, repositories, tmp_path):
    for name in ("owner/float", "owner/int8"):
        AutoModelForCausalLM.from_pretrained(name)
        AutoTokenizer.from_pretrained(name)
        huggingface_hub.snapshot_download(name, allow_patterns="config.json")  # which caches the list of all files
    assert not {"LICENSE", "vocab.txt", "tritonq.json"} & set(hub.fetched)
    cut_off()
    assert template_in(saved(tritonq.convert(float_model()), tmp_path / "saved")) == "main"
    assert torch.equal((model := tritonq.load("owner/int8")).lm_head.weight, repositories[1].lm_head.weight)
    assert template_in(saved(model, tmp_path / "again")) == "main/small"
    assert main(["convert", "owner/float", str(tmp_path / "command")]) == 0
    assert template_in(tmp_path / "command") == "main"


@pytest.mark.parametrize("cached", [None, "tokenizer*"])
def test_a_tokenizer_that_is_not_cached_whole_is_left_out_with_a_warning(hub, cut_off, tmp_path, cached):
    model = tritonq.convert(float_model())
    if cached:
        huggingface_hub.snapshot_download("owner/float", allow_patterns=cached)
    cut_off()
    with pytest.warns(TritonqWarning, match="no tokenizer or processor is saved"):
        assert not list(saved(model, tmp_path / "int8").glob("tokenizer*"))


def test_an_error_keeps_its_cause(hub, cut_off):
    cut_off()
    with pytest.raises(TritonqError, match=f"no checkpoint at owner/int8.*({GATED}|HF_HUB_OFFLINE)"):
        tritonq.load("owner/int8")


def test_load_fetches_only_weights_that_it_can_read(hub, repositories, tmp_path):
    with pytest.raises(TritonqError, match="owner/float is not an int8 checkpoint"):
        tritonq.load("owner/float", revision="v1")
    with pytest.raises(TritonqError, match="there is no checkpoint at owner/typo"):
        tritonq.load("owner/typo")
    assert torch.equal(tritonq.load("owner/int8").lm_head.weight, repositories[1].lm_head.weight)
    assert [name[:8] for name in hub.fetched if name.endswith(".safetensors")] == ["tritonq-"]


def test_a_checkpoint_without_a_config(hub, cut_off, tmp_path):
    layer = tritonq.convert(torch.nn.Linear(8, 8))
    hub.branches["owner/layer", "main"] = contents(saved(layer, tmp_path / "layer"))
    shutil.rmtree(tmp_path / "layer")
    tritonq.load("owner/layer", torch.nn.Linear(8, 8))
    cut_off()
    assert torch.equal(tritonq.load("owner/layer", torch.nn.Linear(8, 8)).codes, layer.codes)
