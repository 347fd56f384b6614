"""Load formats, reloads, and what is refused."""

import json
import shutil

import pytest
import torch
from torch import nn

from tests.vllm_plugin.checkpoints import PROMPTS, check_logits, clear_cases, converted, float_model, saved, version_1
from tests.vllm_plugin.engine import engine, generate


def test_a_folder_from_save_pretrained(tmp_path):
    (model := converted(float_model())).save_pretrained(tmp_path)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        check_logits(llm, model)


def test_a_folder_of_version_1(tmp_path):
    model = converted(float_model(intermediate_size=512), embeddings=True)
    with engine(version_1(model, tmp_path)) as llm:
        check_logits(llm, model)


def test_a_float_model_is_left_alone(tmp_path):
    (model := float_model()).save_pretrained(tmp_path)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        llm.collective_rpc("reload_weights")
        check_logits(llm, model)


def varied(kind="qwen3", **recipe):
    """It has each kind of tensor, a wide rotation and a tied head. Each call gives other weights."""
    model = float_model(kind, intermediate_size=512, tie_word_embeddings=True)
    return converted(model, **{"embeddings": True, "activations": "static"} | recipe)


def addresses(llm):
    return llm.apply_model(lambda model: {name: tensor.data_ptr() for name, tensor in model.named_parameters()})


def reload(llm, **source):
    llm.collective_rpc("reload_weights", kwargs=source)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "bloom"])
def test_reloading_gives_the_new_model_in_the_same_memory(kind, mode, tmp_path, monkeypatch):
    """CUDA graphs hold the addresses."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second, third = (varied(kind) for _ in range(3))
    with engine(saved(first, tmp_path / "first")) as llm:
        before = addresses(llm)
        reload(llm, weights_path=str(saved(second, tmp_path / "second")))
        check_logits(llm, second, is_all_int8=kind != "bloom")
        reload(llm, weights_iterator=reversed(third.state_dict().items()))
        check_logits(llm, third, is_all_int8=kind != "bloom")
        assert addresses(llm) == before


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_trainer_starts_with_dummy_weights_and_sends_one_tensor_at_a_time(mode, tmp_path, monkeypatch):
    from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

    def update(worker):
        start_reload(worker.get_model())
        for pair in model.state_dict().items():
            worker.get_model().load_weights([pair])
        finish_reload(worker.get_model(), worker.model_config, worker.device)

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = varied()
    for path in saved(model, tmp_path).glob("*.safetensors*"):
        path.unlink()
    with engine(tmp_path, load_format="dummy") as llm:
        assert generate(llm, PROMPTS)[1].isfinite().all()
        llm.collective_rpc(update)
        prompts, answers = clear_cases(model)
        assert generate(llm, prompts)[0] == answers


def damaged(folder):
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4000] + bytes(4000))
    return folder


def test_a_folder_that_does_not_fit_is_not_reloaded_and_the_model_runs_on(tmp_path):
    unrotated = varied(rotate=False)
    with engine(saved(model := varied(), tmp_path / "first")) as llm:
        with pytest.raises(ValueError, match="safetensors is damaged"):
            reload(llm, weights_path=str(damaged(saved(varied(), tmp_path / "damaged"))))
        with pytest.raises(ValueError, match=r"'model.*' converted in another way than the running model"):
            reload(llm, weights_path=str(saved(unrotated, tmp_path / "unrotated")))
        check_logits(llm, model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_proj.codes": None}, "lacks codes of 'model.layers.1.self_attn.qkv_proj'"),
        ({"o_proj.rotation": torch.tensor(0)}, "o_proj' with a rotation of 64, and cannot load one of 0"),
        ({"o_proj.weight": torch.ones(128, 128)}, "o_proj' that has no tensor 'weight'"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(change, message, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.model_executor.model_loader.reload.lifecycle._weight_update_active", False)  # afterwards
    model = varied()
    tensors = model.state_dict() | {f"model.layers.1.self_attn.{name}": tensor for name, tensor in change.items()}
    with engine(saved(model, tmp_path)) as llm, pytest.raises(ValueError, match=message):
        reload(llm, weights_iterator=(pair for pair in tensors.items() if pair[1] is not None))


@pytest.mark.parametrize("load_format", ["safetensors", "runai_streamer"])
def test_another_reader_of_our_files(load_format, tmp_path):
    with engine(saved(model := varied("bloom"), tmp_path), load_format=load_format) as llm:
        check_logits(llm, model, is_all_int8=False)


@pytest.mark.parametrize("write", [saved, version_1])
def test_sharded_state(write, tmp_path):
    folder, shards = write(varied(), tmp_path / "folder"), tmp_path / "shards"
    shutil.copytree(folder, shards, ignore=shutil.ignore_patterns("*.safetensors"))
    with engine(folder) as llm:
        llm.collective_rpc("save_sharded_state", kwargs={"path": str(shards)})
        expected = generate(llm, PROMPTS)[1]
    for load_format in ("sharded_state", "runai_streamer_sharded"):
        with engine(shards, load_format=load_format) as llm:
            assert torch.equal(generate(llm, PROMPTS)[1], expected)


def test_a_later_stage_of_a_pipeline_skips_the_layers_of_earlier_ones(tmp_path, monkeypatch):
    """One rank, which builds only the second layer."""
    monkeypatch.setattr("vllm.distributed.utils.get_pp_indices", lambda *_: (1, 2))
    with engine(saved(model := converted(float_model("qwen3")), tmp_path)) as llm:
        del model.model.layers[0]
        check_logits(llm, model)


def refused(folder, message, **settings):
    with pytest.raises(ValueError, match=message), engine(folder, **settings):
        pass


@pytest.mark.parametrize("load_format", ["pt", "npcache", "mistral"])
def test_other_load_formats_are_refused(load_format, tmp_path):
    refused(saved(converted(float_model()), tmp_path), f"with --load-format {load_format}", load_format=load_format)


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


def test_a_layer_that_vllm_does_not_know_is_refused(tmp_path):
    model = float_model()
    model.model.layers[0].mlp.extra = nn.Linear(128, 128, bias=False)
    refused(version_1(converted(model, calibration=None), tmp_path), "no int8 layer for 'model.layers.0.mlp.extra'")


@pytest.mark.parametrize("missing", ["k_proj.codes", "v_proj.multiplier", "k_proj", "o_proj"])
def test_a_missing_tensor_is_refused(tmp_path, missing):
    folder = version_1(converted(float_model()), tmp_path, f"model.layers.1.self_attn.{missing}")
    refused(folder, "lacks .* of 'model.layers.1.self_attn.(qkv|o)_proj'")


def test_a_missing_tensor_of_a_table_or_a_tied_head_is_refused(tmp_path):
    refused(version_1(varied("bloom"), tmp_path, "transformer.word_embeddings.codes"), "lacks .* 'word_embeddings'")
    refused(version_1(varied(), tmp_path, "lm_head.input_scale"), "lacks input_scale of 'lm_head'")


def test_a_layer_that_only_the_config_has_is_refused(tmp_path, monkeypatch):
    """In a folder, and in a checkpoint from the hub, which is here one in its cache."""
    repository, commit = tmp_path / "models--owner--int8", "1" * 40
    folder = saved(model := converted(float_model()), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    config = json.loads((folder / "config.json").read_text())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("vllm.engine.arg_utils.get_model_path", lambda name, _: name)  # as when it is online
    with engine("owner/int8") as llm:
        check_logits(llm, model)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    for name in (folder, "owner/int8"):
        refused(name, "it lacks model.layers.2")


def test_a_pattern_of_endless_names_is_refused(tmp_path):
    config = json.loads((saved(converted(float_model()), tmp_path) / "config.json").read_text())
    config["quantization_config"]["layers"][0]["names"] = ["{0..999999999}.{1..0}"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    refused(tmp_path, "range of layers that is empty")


def test_damage_is_refused(tmp_path):
    refused(damaged(saved(converted(float_model()), tmp_path)), "safetensors is damaged")
