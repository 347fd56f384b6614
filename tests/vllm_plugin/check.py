"""The plugin inside vLLM. `.ci/vllm` installs vLLM and runs this file, which the other tests do not collect."""

import json
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import tritonq
from tests import models
from tests.support import ROOT, sqnr
from tests.vllm_plugin.loader import load
from tritonq.checkpoint.structure import structure_of

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 200}
IDS = torch.arange(3, 90, 7)

ARCHITECTURES = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite opt gpt2 gpt_neox".split()
RECIPES = {
    "no data": {"calibration": None},
    "plain": {"rotate": False, "calibration": None},
    "static": {"activations": "static"},
    "head": {"include": "*"},
    "embeddings": {"embeddings": True},
    "static embeddings": {"embeddings": True, "activations": "static"},
    "some float": {"exclude": ["*.0.mlp", "*.1.self_attn.o_proj"]},
}


def float_model(kind="llama", **sizes):
    """vLLM runs Llama on transformers' modules, and Qwen3 on its own, whose o_proj has no bias."""
    usual = {"initializer_range": 0.1, "pad_token_id": 0, "attention_bias": kind == "llama"}
    return models.causal(kind, **SIZES | usual | sizes)


def converted(model, **recipe):
    return tritonq.convert(model, **{"calibration": [models.tokens(), IDS[None]]} | recipe)


def saved(model, folder):
    tritonq.save(model, folder)
    return folder


@torch.no_grad()
def expected(model):
    return model(IDS[None]).logits[0]


def int8_bytes(tensors):
    return sum({own.data_ptr(): own.numel() for own in tensors if own.dtype == torch.int8}.values())


def check_same(model, folder):
    """Norms and attention round differently there, which flips a code now and then."""
    theirs, logits = load(folder)
    assert sqnr(logits(IDS), expected(model)) > 38
    assert 1 <= int8_bytes(theirs.parameters()) / int8_bytes(model.state_dict().values()) < 1.05  # it pads tables


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_gives_our_logits(kind, tmp_path):
    check_same(model := converted(float_model(kind)), saved(model, tmp_path))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_our_logits(kind, is_tied, recipe, tmp_path):
    model = converted(float_model(kind, tie_word_embeddings=is_tied), **RECIPES[recipe])
    check_same(model, saved(model, tmp_path))


def test_a_wide_rotation(tmp_path):
    model = converted(float_model(intermediate_size=512))
    assert model.model.layers[0].mlp.down_proj.rotation == 256
    check_same(model, saved(model, tmp_path))


def test_a_folder_from_save_pretrained(tmp_path):
    (model := converted(float_model())).save_pretrained(tmp_path)
    check_same(model, tmp_path)


def version_1(model, folder, without=()):
    """As `save_pretrained` wrote it, without checksums."""
    header = {"quant_method": "tritonq", "version": 1, "structure": structure_of(model)}
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "quantization_config": header}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: own.clone() for name, own in model.state_dict().items() if not name.startswith(without)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_folder_of_version_1(tmp_path):
    check_same(model := converted(float_model()), version_1(model, tmp_path))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.no_grad()
def test_joined_layers_equal_ours_bit_for_bit(tmp_path, backend, dtype):
    model = converted(float_model("qwen3").to(getattr(torch, dtype)))
    theirs, ours = load(saved(model, tmp_path), dtype)[0].model.layers[1], model.model.layers[1]
    x, attention = torch.randn(5, 128, dtype=model.dtype), ours.self_attn
    with tritonq.use_backend(backend):
        for joined, parts in (
            (theirs.self_attn.qkv_proj, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (theirs.mlp.gate_up_proj, (ours.mlp.gate_proj, ours.mlp.up_proj)),
        ):
            assert torch.equal(joined(x)[0], torch.cat([part(x) for part in parts], -1))


@torch.no_grad()
def test_its_layers_trace_into_one_graph(tmp_path):
    """vLLM compiles a model whole, for any number of tokens."""
    model = load(saved(converted(float_model("qwen3"), embeddings=True), tmp_path))[0].model
    graphs = []

    def run(ids):
        return model.layers[0].self_attn.qkv_proj(model.embed_tokens(ids))[0]

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert all(torch.equal(compiled(ids), run(ids)) for ids in (IDS, IDS[:5]))
    assert len(graphs) == 1
    assert "tritonq.linear" in graphs[0].code


def test_two_ranks(tmp_path):
    """With 200 or 768 inner channels, or 3 heads to a rank, the ranks part inside a rotation block."""
    cases = {
        "whole blocks": (float_model(intermediate_size=512), {}),
        "split wide blocks": (float_model(intermediate_size=768), {}),
        "split blocks": (float_model(num_attention_heads=6, hidden_size=192), {}),
        "one key head": (float_model("qwen3", num_key_value_heads=1), {}),
        "tied embeddings": (float_model("qwen3", tie_word_embeddings=True), {"embeddings": True}),
        "static": (float_model(intermediate_size=512), {"activations": "static"}),
        "joined on disk": (float_model("phi3"), {}),
    }
    originals = {name: expected(model) for name, (model, _) in cases.items()}
    for name, (model, recipe) in cases.items():
        saved(converted(model, **recipe), tmp_path / name)
    torch.save(IDS, tmp_path / "ids.pt")
    command = [sys.executable, "-m", "tests.vllm_plugin.loader", str(tmp_path)]
    with subprocess.Popen([*command, "1"], cwd=ROOT) as other:
        try:
            subprocess.run([*command, "0"], cwd=ROOT, check=True, timeout=280)
            assert other.wait(60) == 0
        finally:
            other.kill()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    for name, (model, _) in cases.items():
        # Each rank scales its own part of a token, so the result is as close to float as ours, but not equal to it.
        assert sqnr(first[name][0], originals[name]) > sqnr(expected(model), originals[name]) - 1, name
        assert max(first[name][1], second[name][1]) < 0.75 * int8_bytes(model.state_dict().values()), name
    assert sqnr(first["static"][0], expected(cases["static"][0])) > 38


@pytest.mark.parametrize("format", ["compressed-tensors", "compressed-tensors-rotated"])
def test_an_export_needs_no_plugin(tmp_path, format):
    """Its kernels are vLLM's, which are not here, so it only loads."""
    model = converted(float_model("qwen3", intermediate_size=256), format=format)
    tritonq.save(model, tmp_path, format)
    theirs, ours = load(tmp_path, "bfloat16", is_run=False)[0].model.layers[1].mlp, model.model.layers[1].mlp
    assert torch.equal(theirs.gate_up_proj.weight, torch.cat([ours.gate_proj.codes, ours.up_proj.codes]))


def test_registering_twice_changes_nothing_and_the_config_reaches_a_worker(tmp_path):
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    from tritonq.plugins.vllm import register

    config = load(saved(converted(float_model()), tmp_path))[0].quant_config
    register()
    assert QUANTIZATION_METHODS.count("tritonq") == 1
    assert vars(pickle.loads(pickle.dumps(config))) == vars(config)


def refused(folder, message):
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_int8_experts_are_refused(tmp_path):
    refused(saved(converted(float_model("mixtral")), tmp_path), r"cannot serve 'model.layers.0.mlp.experts.*`exclude`")


def test_zero_points_are_refused(tmp_path):
    model = converted(float_model(), activations="static")
    model.model.layers[1].mlp.down_proj.input_zero_point = torch.ones(1, dtype=torch.int32)
    refused(version_1(model, tmp_path), "cannot serve 'model.layers.1.mlp.down_proj', which has zero points")


def test_joined_layers_must_be_alike(tmp_path):
    model = converted(float_model(), exclude="*.1.self_attn.k_proj")
    refused(saved(model, tmp_path), "joins q_proj, k_proj, v_proj into 'model.layers.1.self_attn.qkv_proj'")
    model = converted(float_model())
    model.model.layers[0].mlp.up_proj.multiplier = torch.ones(128)
    refused(saved(model, tmp_path), "into 'model.layers.0.mlp.gate_up_proj' differ in their multiplier")


@pytest.mark.parametrize("missing", ["k_proj.codes", "v_proj.multiplier", "k_proj", "o_proj"])
def test_a_missing_tensor_is_refused(tmp_path, missing):
    folder = version_1(converted(float_model()), tmp_path, f"model.layers.1.self_attn.{missing}")
    refused(folder, "lacks .* of 'model.layers.1.self_attn.(qkv|o)_proj'")


def test_a_layer_that_only_the_config_has_is_refused(tmp_path, monkeypatch):
    """In a folder, and in a checkpoint from the hub, which is here one in its cache."""
    repository, commit = tmp_path / "models--owner--int8", "1" * 40
    folder = saved(converted(float_model()), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    config = json.loads((folder / "config.json").read_text())
    load(folder)  # which starts the process group
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("vllm.engine.arg_utils.get_model_path", lambda name, _: name)  # as when it is online
    load("owner/int8")
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    for name in (folder, "owner/int8"):
        refused(name, "it lacks model.layers.2")


def test_a_pattern_of_endless_names_is_refused(tmp_path):
    config = json.loads((saved(converted(float_model()), tmp_path) / "config.json").read_text())
    config["quantization_config"]["layers"][0]["names"] = ["{0..999999999}.{1..0}"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(tmp_path, "range of layers that is empty")


def test_damage_is_found_before_the_model_is_built(tmp_path):
    (shard,) = saved(converted(float_model()), tmp_path).glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4000] + bytes(4000))
    refused(tmp_path, shard.name)
