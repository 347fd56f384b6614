"""Architectures and recipes in vLLM's engine. Only `.ci/vllm` runs the files named `check_*`."""

from unittest import mock

import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.vllm_plugin.checkpoints import (
    PROMPTS,
    SIZES,
    check_close,
    check_logits,
    converted,
    float_model,
    int8_bytes,
    outputs_of,
    saved,
)
from tests.vllm_plugin.engine import engine

ARCHITECTURES = (
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 granite opt gpt2 gpt_neox falcon bloom".split()
)
RECIPES = {
    "no data": {"calibration": None},
    "plain": {"rotate": False, "calibration": None},
    "static": {"activations": "static"},
    "head": {"include": "*"},
    "embeddings": {"embeddings": True},
    "static embeddings": {"embeddings": True, "activations": "static"},
    "some float": {"exclude": ["*.0.mlp", "*.1.self_attn.o_proj"]},
}


def check_same(model, folder):
    with engine(saved(model, folder)) as llm:
        check_logits(llm, model)
        (theirs,) = llm.apply_model(lambda theirs: int8_bytes(theirs.parameters()))
    assert 1 <= theirs / int8_bytes(model.state_dict().values()) < 1.05  # it pads tables


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_gives_our_logits(kind, tmp_path):
    check_same(converted(float_model(kind)), tmp_path)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_our_logits(kind, is_tied, recipe, tmp_path):
    check_same(converted(float_model(kind, tie_word_embeddings=is_tied), **RECIPES[recipe]), tmp_path)


def test_a_wide_rotation(tmp_path):
    model = converted(float_model(intermediate_size=512))
    assert model.model.layers[0].mlp.down_proj.rotation == 256
    check_same(model, tmp_path)


def test_falcon_with_groups_of_heads(tmp_path):
    model = float_model("falcon", new_decoder_architecture=True, num_kv_heads=2)
    check_same(converted(model, activations="static"), tmp_path)


@pytest.mark.parametrize(("kind", "is_tied"), [("falcon", False), ("falcon", True), ("bloom", True)])
def test_a_table_that_vllm_has_only_in_float_is_dequantized(kind, is_tied, tmp_path, caplog):
    model = converted(float_model(kind, tie_word_embeddings=is_tied), embeddings=True)
    with engine(saved(model, tmp_path)) as llm:
        check_logits(llm, model, is_all_int8=not is_tied)
    assert "only in float: 'word_embeddings'" in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.no_grad()
def test_joined_layers_equal_ours_bit_for_bit(tmp_path, dtype):
    model = converted(float_model("qwen3").to(getattr(torch, dtype)))
    x, ours = torch.randn(5, 128, dtype=model.dtype), model.model.layers[1]
    with engine(saved(model, tmp_path), dtype=dtype) as llm:
        (theirs,) = llm.apply_model(lambda theirs: theirs.model.layers[1])
        for joined, parts in (
            (theirs.self_attn.qkv_proj, (ours.self_attn.q_proj, ours.self_attn.k_proj, ours.self_attn.v_proj)),
            (theirs.mlp.gate_up_proj, (ours.mlp.gate_proj, ours.mlp.up_proj)),
        ):
            for backend in ("cpu", "triton"):
                with tritonq.use_backend(backend):
                    assert torch.equal(joined(x)[0], torch.cat([part(x) for part in parts], -1))


@pytest.mark.parametrize("format", ["compressed-tensors", "compressed-tensors-rotated"])
def test_an_export_needs_no_plugin(tmp_path, format):
    """Its kernels are vLLM's, which are not here, so it only loads."""
    model = converted(float_model("qwen3", intermediate_size=256), format=format)
    without_kernels = mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading")
    with without_kernels, engine(saved(model, tmp_path, format), dtype="bfloat16") as llm:
        (theirs,) = llm.apply_model(lambda theirs: theirs.model.layers[1].mlp.gate_up_proj.weight)
    ours = model.model.layers[1].mlp
    assert torch.equal(theirs, torch.cat([ours.gate_proj.codes, ours.up_proj.codes]))


def encoder(kind, auto_class, **options):
    sizes = {"vocab_size": models.VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 64, "pad_token_id": 0}
    sizes["position_embedding_type"] = "absolute"  # as in the published models, for vLLM requires it
    return auto_class.from_config(transformers.AutoConfig.for_model(kind, **SIZES | sizes | options)).eval()


def pooled(folder, task, **settings):
    with engine(folder, runner="pooling", pooler_config={"use_activation": False}, **settings) as llm:
        return torch.stack([result.outputs.data for result in llm.encode(PROMPTS, pooling_task=task, use_tqdm=False)])


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert"])
@pytest.mark.parametrize("embeddings", [False, True])
def test_an_encoder_embeds_as_ours(kind, embeddings, tmp_path):
    model = converted(encoder(kind, transformers.AutoModel), embeddings=embeddings)
    expected = torch.stack([states[0] for states in outputs_of(model)])
    check_close(pooled(saved(model, tmp_path), "embed"), expected)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("has_head", [False, True])
def test_a_decoder_embeds_as_ours(kind, has_head, tmp_path):
    model = converted(float_model(kind) if has_head else float_model(kind).base_model, embeddings=True)
    expected = torch.stack([states[-1] for states in outputs_of(model.base_model)])
    check_close(pooled(saved(model, tmp_path), "embed"), expected)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "modernbert", "qwen3"])
@pytest.mark.parametrize("include", [None, "*"])
def test_a_classifier_scores_as_ours(kind, include, tmp_path):
    """A cross-encoder is one with a single label. More labels make a better test."""
    sizes = {"num_key_value_heads": 2, "head_dim": 32} if kind == "qwen3" else {}
    model = encoder(kind, transformers.AutoModelForSequenceClassification, num_labels=40, **sizes)
    model = converted(model, include=include)
    check_close(pooled(saved(model, tmp_path), "classify"), torch.stack(outputs_of(model)), kind == "qwen3")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_reranks_with_rows_of_its_int8_head(is_tied, tmp_path):
    """As Qwen3-Reranker and bge-reranker-v2-gemma do."""
    model = converted(float_model("qwen3", tie_word_embeddings=is_tied), embeddings=True)
    reranker = {"classifier_from_token": [f"w{token}" for token in range(10, 50)], "method": "no_post_processing"}
    results = pooled(saved(model, tmp_path), "classify", convert="classify", hf_overrides=reranker)
    check_close(results, torch.stack([logits[-1, 10:50] for logits in outputs_of(model)]), is_all_int8=False)
