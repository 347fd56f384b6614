"""transformers' caches under the attention op, in float and in int8."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonq
from tests import models
from tests.blocks.support import assert_same, both, build, logits, native_calls, needs_newer, padded
from tests.support import sqnr
from tests.tools import sweep


def step(model, cache, ids):
    return model(ids, past_key_values=cache).logits


def cache_of(model, ids):
    return model(ids).past_key_values


@pytest.fixture(scope="module", params=["llama", "mistral"])
def pair(request):
    return both(build(request.param, sliding_window=6 if request.param == "mistral" else None))


@settings(max_examples=25)
@given(st.lists(st.sampled_from("token token three many crop keep copy shallow pickle edit data swap flip".split())))
def test_whatever_is_done_to_a_cache_it_holds_what_transformers_own_would(pair, actions):
    def story(model):
        cache, outs, kept = cache_of(model, ids[:, :3]), [], []
        for i, action in enumerate([*actions, "token"]):
            layer = cache.layers[i % 2]
            if action in ("token", "three", "many"):
                outs.append(step(model, cache, ids[:, -{"token": 1, "three": 3, "many": 40}[action] :].roll(i, 1)))
            elif action == "crop" and cache.get_seq_length() in range(3, 6 if layer.is_sliding else 999):
                cache.crop(-2)
            elif action == "keep":
                kept.append((layer.keys[:, :, -1], layer.keys[:, :, -1].clone()))
            elif action in ("copy", "pickle"):
                cache = copy.deepcopy(cache) if action == "copy" else pickle.loads(pickle.dumps(cache))
            elif action == "shallow":
                other = copy.copy(cache)
                other.layers = list(map(copy.copy, cache.layers))
                outs += [step(model, cache, ids[:, :1]), step(model, other, ids[:, 1:2])]
            elif action == "edit":
                layer.values.mul_(-2)
            elif action == "data":
                layer.values.data = -layer.values
            elif action == "swap":
                layer.keys, layer.values = layer.values, layer.keys
                kept.clear()
            elif action == "flip":
                cache.reorder_cache(torch.tensor([1, 0]))
        assert all(torch.equal(*own) for own in kept)
        return torch.cat([*outs, *(layer.values.flatten(2)[:, :, :16].repeat(1, 1, 6) for layer in cache.layers)], 1)

    ids = models.tokens(2, 40)
    assert_same(*map(story, pair), least=25)


def test_a_cache_is_not_copied_for_a_token_nor_after_a_crop_and_lets_go_of_its_memory():
    model, ids = tritonq.convert(build("llama")), models.tokens(1, 20)
    layer = (cache := cache_of(model, ids)).layers[1]
    memory = weakref.ref(layer.keys.untyped_storage())
    for _ in range(3):
        step(model, cache, ids[:, :4])
        cache.crop(-2)
    assert layer.keys.untyped_storage() is memory()
    cache.reorder_cache(torch.tensor([0]))
    assert memory() is None


@needs_newer
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_prompt_lookup_takes_one_native_call_for_each_step(kind, kv_cache):
    model, ids = (
        tritonq.convert(build(kind, sliding_window=None if kind == "llama" else 8), kv_cache=kv_cache),
        torch.tensor([[4, 5, 6, 7] * 2]),
    )
    options = {"do_sample": False, "max_new_tokens": 20, "min_new_tokens": 20, "pad_token_id": 0}
    with native_calls() as counts:
        looked_up = model.generate(ids, prompt_lookup_num_tokens=3, **options)
    assert set(counts) == {4}
    assert torch.equal(looked_up, model.generate(ids, **options))


@needs_newer
@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {}, {"num_beams": 2, "prefix_allowed_tokens_fn": lambda *_: [5, 6], "max_new_tokens": 2}),
        ("mistral", {"sliding_window": 4}, {}),
        ("mistral", {"sliding_window": 4}, {"cache_implementation": "static"}),
        ("qwen2", {}, {}),
        ("gpt_oss", {"num_experts_per_tok": 4}, {}),  # with all its experts, no rounding can tip the router
        ("gpt2", {}, {}),
    ],
)
def test_an_int8_cache_gives_nearly_the_same_on_the_kernels_and_in_pytorch(kind, config, options):
    model, ids = models.gpt2() if kind == "gpt2" else build(kind, **config), models.tokens()
    usual, int8 = (tritonq.convert(copy.deepcopy(model), kv_cache=own) for own in (None, "int8"))
    options = options | padded(ids) | {"min_new_tokens": 2}
    with native_calls() as counts:
        actual = logits(int8, ids, **options)
    assert 4 in counts
    assert 25 < sweep.worst_sqnr(actual, logits(usual, ids, **options)) < 80
    with tritonq.use_backend("reference"):
        assert_same(logits(int8, ids, **options), actual, least=27)


def test_an_int8_cache_takes_little_more_than_half_of_bf16s_bytes_and_can_be_reused():
    model, ids = build("llama", head_dim=64).bfloat16(), models.tokens(2, 30)
    usual, int8 = (tritonq.convert(copy.deepcopy(model), kv_cache=own) for own in (None, "int8"))
    floats, codes = (cache_of(own, ids[:, :20]) for own in (usual, int8))
    assert codes.layers[0].keys.dtype == torch.int8
    assert codes.layers[0].keys.nbytes <= 0.55 * floats.layers[0].keys.nbytes
    expected = int8(ids).logits[:, 18:]
    for prefix in (copy.deepcopy(codes), pickle.loads(pickle.dumps(codes)), floats, codes):
        prefix.crop(-2)
        assert_same(step(int8, prefix, ids[:, 18:]), expected, least=23)
        assert prefix.layers[1].values.dtype == torch.int8


def test_keys_with_a_bias_40_times_the_usual_lose_nothing_more():
    def error(factor):
        model = build("qwen2", head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        for block in model.model.layers:  # as in Qwen2, it lies in the channels that turn slowly
            block.self_attn.k_proj.bias.view(2, 2, 32)[:, :, 24:].normal_(std=0.6 * factor)
        usual, int8 = (tritonq.convert(copy.deepcopy(model), kv_cache=own) for own in (None, "int8"))
        return sqnr(int8(ids).logits, usual(ids).logits)

    ids = models.tokens(2, 60)
    assert error(40) > max(error(1) - 2, 30)


def test_the_int8_cache_holds_under_hooks_and_gradients_and_is_saved(tmp_path):
    model, ids = tritonq.convert(build("llama"), kv_cache="int8"), models.tokens()
    tritonq.save(model, tmp_path)
    for own in (tritonq.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert "the KV cache is int8" in str(tritonq.report(own))
        assert torch.equal(logits(own, ids), logits(model, ids))
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    assert cache_of(model, ids).layers[0].keys.dtype == torch.int8
    gradients = []
    with torch.enable_grad():
        for use_cache in (True, False):
            x = model.model.embed_tokens(ids)
            gradients += torch.autograd.grad(model(inputs_embeds=x, use_cache=use_cache).logits[:, -1].sum(), x)
    assert 25 < sqnr(gradients[0][:, 0], gradients[1][:, 0]) < 80
    assert cache_of(tritonq.dequantize(model), ids).layers[0].keys.dtype == torch.float32


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (models.mlp, {}, "Sequential has none"),
        (lambda: build("opt"), {}, r"layers.0.self_attn \(OPTAttention\) is none"),
        (models.t5, {}, "T5Attention"),
        (models.llama, {"kv_cache": "fp8"}, "must be 'int8' or None"),
        (models.llama, {"fuse": False}, "fuse=False"),
        (models.llama, {"format": "compressed-tensors"}, "compressed-tensors"),
    ],
)
def test_a_model_that_cannot_use_an_int8_cache_is_refused_before_it_changes(make, options, cause):
    with pytest.raises(tritonq.TritonqError, match=cause):
        tritonq.convert(model := make(), **{"kv_cache": "int8"} | options)
    assert tritonq.report(model).coverage == 0


def test_an_unknown_cache_is_left_to_itself_or_refused_for_int8():
    class Doubling(transformers.DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, 2 * values, *args, **kwargs)

    (fused, plain), ids = both(build("llama")), models.tokens()
    assert_same(*(step(own, transformers.Cache(layer_class_to_replicate=Doubling), ids) for own in (fused, plain)))
    with pytest.raises(tritonq.TritonqError, match="not with Doubling"):
        step(tritonq.convert(fused, kv_cache="int8"), transformers.Cache(layer_class_to_replicate=Doubling), ids)
