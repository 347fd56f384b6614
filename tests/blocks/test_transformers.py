"""The blocks of transformers' models. A new release that changes a body which we match fails here."""

import importlib
import inspect

import numpy as np
import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.blocks.support import (
    GREEDY,
    IS_EARLY,
    assert_mostly_same,
    assert_same,
    both,
    build,
    kinds,
    logits,
    native_calls,
    needs_newer,
    padded,
)
from tests.support import kernels
from tests.tools import sweep
from tritonq.blocks import layouts
from tritonq.introspect import fingerprints

DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
NEWER = (
    "smollm3",
    "ministral3",
    "granite",
    "glm4",
    "olmo2",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "granitemoe",
    "gpt_oss",
)
OWN_MIXERS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "llama4_text", "deepseek_v3")


def assert_nothing_is_unknown(model, but=()):
    lines = [line for line in str(tritonq.report(model)).splitlines() if line.startswith("not fused")]
    unknown = {
        type(module).__name__: fingerprints.fingerprint(inspect.getsource(fingerprints.unwrapped(type(module).forward)))
        for module in model.modules()
        if type(module).__module__.startswith("transformers.") and not fingerprints.name_of(module)
    }
    assert not [line for line in lines if not any(name in line for name in but)], f"read these: {unknown}"


@pytest.mark.parametrize("kind", [*DECODERS, *(pytest.param(kind, marks=needs_newer) for kind in NEWER)])
def test_a_decoder_is_known_and_computes_the_same(kind):
    (fused, plain), ids = both(build(kind)), models.tokens(3, 20)
    check = assert_mostly_same if "experts" in repr(plain) else assert_same
    assert_nothing_is_unknown(fused)
    assert ("norm" in kinds(fused)["qkv_proj" if kind == "phi3" else "v_proj"]) == (kind != "olmo2")
    if not IS_EARLY:
        assert "all 2 blocks are one native call" in tritonq.report(fused).fusions[0]
        with native_calls() as counts:
            logits(fused, ids[:, :4], cache_implementation="dynamic")
        assert counts == [4] * 6
    check(fused(ids).logits, plain(ids).logits)
    check(logits(fused, ids), logits(plain, ids))
    check(logits(fused, ids, **padded(ids)), logits(plain, ids, **padded(ids)))
    assert fused.state_dict().keys() == plain.state_dict().keys()
    assert repr(fused) == repr(plain)
    assert not tritonq.report(plain).fusions


@needs_newer
@pytest.mark.parametrize("kind", OWN_MIXERS)
def test_a_block_with_its_own_mixer_fuses_the_rest(kind):
    model, ids = sweep.small_model(kind, transformers.AutoModelForCausalLM, 4), models.tokens(2, 9)
    fused, plain = both(model)
    assert_nothing_is_unknown(fused, but=["self_attn", "linear_attn"])
    with native_calls() as counts:
        fused(ids)
    assert counts == [1] * 8  # a norm and a feed-forward half for each block
    assert_mostly_same(logits(fused, ids), logits(plain, ids))


@needs_newer
def test_a_routers_settings_take_effect_whatever_their_type():
    (fused, plain), ids = both(build("qwen3_moe")), models.tokens(2, 8)
    before = [fused(ids).logits for _ in range(3)][-1]
    for block in (*fused.model.layers, *plain.model.layers):
        block.mlp.gate.top_k = np.int64(3)
    assert_mostly_same(fused(ids).logits, plain(ids).logits)
    assert not torch.equal(fused(ids).logits, before)


@needs_newer
def test_the_text_model_of_qwen3_vl_is_one_call_except_where_it_adds_the_features_of_an_image():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 96}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = transformers.Qwen3VLTextConfig(num_attention_heads=4, num_key_value_heads=2, rope_parameters=rope, **sizes)
    (fused, plain), ids = both(transformers.Qwen3VLTextModel(config).eval()), models.tokens(1, 6)
    image = {"visual_pos_masks": torch.arange(6)[None] < 2, "deepstack_visual_embeds": [torch.randn(2, 64)]}
    for options, expected in (({}, [4]), (image, [2, 2])):
        with native_calls() as counts:
            assert_same(fused(ids, **options)[0], plain(ids, **options)[0])
        assert counts == expected


@needs_newer
def test_every_class_that_a_family_names_has_a_known_body_and_a_changed_one_is_warned_of(monkeypatch):
    found = {}
    for family in (*DECODERS, *NEWER, *OWN_MIXERS, "qwen3_vl", "gpt2", "vit", "bert", "whisper", "t5"):
        family = family.removesuffix("_text")
        found |= vars(importlib.import_module(f"transformers.models.{family}.modeling_{family}"))
    names = [name for name in layouts.EXPECTED if not (name.endswith("-5.0") or name.startswith(("Flux", "Wan")))]
    assert not [name for name in names if not fingerprints.function_name(found[name].forward)]
    forward = found["GraniteDecoderLayer"].forward
    monkeypatch.setattr(found["GraniteDecoderLayer"], "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    with pytest.warns(tritonq.TritonqWarning, match="GraniteDecoderLayer"):
        model = tritonq.convert(build("granite"))
    assert "not fused in model.layers.*: GraniteDecoderLayer has a forward that" in str(tritonq.report(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
def test_half_floats(kind, dtype):
    (fused, plain), ids = both(build(kind).to(dtype)), models.tokens()
    assert_same(logits(fused, ids), logits(plain, ids), least=23)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("options", [{}, {"calibration": [models.tokens()], "activations": "static"}])
def test_a_llama_block_takes_eight_launches_and_one_for_a_tokens_attention(kernel_device, tokens, options):
    model = models.causal("llama", num_hidden_layers=1, max_position_embeddings=128).to(kernel_device)
    (fused, plain), ids = both(model, **options), models.tokens(1, tokens).to(kernel_device)
    layer = ["quantize", "decode" if tokens == 1 else "grouped"]
    assert kernels(lambda: fused(ids)) == layer + ["attention"] * (tokens == 1) + layer * 3
    assert len(kernels(lambda: plain(ids))) == 14
    assert_same(fused(ids).logits, plain(ids).logits)


@pytest.mark.parametrize("tokens", [1, 9])
def test_on_the_cpu_a_llama_block_leaves_torch_no_arithmetic(tokens):
    if tokens > tritonq.backends.select(torch.device("cpu")).attention_tokens:
        pytest.skip("prompts take PyTorch's attention on this CPU")
    model, profiler = tritonq.convert(build("llama")), torch.profiler.profile()
    cache = model(models.tokens()).past_key_values
    model.model.layers[0].register_forward_pre_hook(lambda *_: profiler.start())
    model.model.layers[1].register_forward_hook(lambda *_: profiler.stop())
    model(models.tokens(2, tokens), past_key_values=cache)
    seen = {event.name for event in profiler.events()}
    assert "aten::new_empty" in seen
    harmless = "new_empty empty as_strided expand set_ detach detach_ slice is_set_to to lift_fresh".split()
    assert {name.removeprefix("aten::") for name in seen} <= set(harmless)


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {}, {"use_cache": False}),
        (
            "llama",
            {},
            {"num_beams": 2, "prefix_allowed_tokens_fn": lambda *_: [5, 6], "max_new_tokens": 2, "min_new_tokens": 2},
        ),
        (
            "llama",
            {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
            {"max_new_tokens": 45, "min_new_tokens": 45},
        ),
        ("llama", {"attn_implementation": "eager"}, {}),
        ("mistral", {"sliding_window": 4}, {}),
        ("mistral", {"sliding_window": 4}, {"cache_implementation": "static"}),
        ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 0.5, "sliding_window": 4}, {}),
        ("gemma3_text", {"sliding_window": 4}, {"max_new_tokens": 45, "min_new_tokens": 45}),
        ("mistral", {"sliding_window": 22}, {"cache_implementation": "static"}),
        ("phi3", {"partial_rotary_factor": 0.5}, {}),
    ],
)
def test_caches_windows_and_soft_caps(kind, config, options):
    (fused, plain), ids = both(build(kind, **config)), models.tokens()
    assert_same(*(logits(model, ids, **padded(ids), **options) for model in (fused, plain)))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_stack_in_one_call_is_its_blocks_bit_for_bit_on_any_number_of_threads(threads):
    model, ids = (
        tritonq.convert(build("qwen3", hidden_size=320, intermediate_size=700, head_dim=64)),
        models.tokens(65, 12),
    )
    usual = torch.get_num_threads()  # 65 sequences are too many for one call
    torch.set_num_threads(threads)
    try:
        hidden = [
            model.model(ids[:count, -1:], past_key_values=model(ids[:count]).past_key_values)[0]
            for count in (65, 16, 1)
        ]
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(hidden[0][:16], hidden[1])
    assert torch.equal(hidden[0][:1], hidden[2])


def test_attentions_and_hidden_states_are_tensors_and_asking_for_them_unfuses_nothing_for_good():
    (fused, plain), ids = both(build("llama", attn_implementation="eager")), models.tokens()
    before = tritonq.report(fused).fusions
    ours, theirs = (model(ids, output_attentions=True, output_hidden_states=True) for model in (fused, plain))
    assert (len(ours.attentions), len(ours.hidden_states)) == (2, 3)
    for pair in zip(ours.attentions + ours.hidden_states, theirs.attentions + theirs.hidden_states, strict=True):
        assert_same(*pair)
    assert tritonq.report(fused).fusions == before
    with tritonq.use_backend("triton"):
        assert len(kernels(lambda: fused(ids))) == (16 if IS_EARLY else 18)  # 5.0 keeps its own attention


def test_a_patched_rotary_embedding_or_attention_function_is_called(monkeypatch):
    (fused, plain), ids = both(build("llama")), models.tokens()
    usual, home = logits(fused, ids), importlib.import_module(type(plain.model).__module__)
    monkeypatch.setattr(home, "rotate_half", lambda x: -x)
    assert_same(changed := logits(fused, ids), logits(plain, ids))
    assert sweep.worst_sqnr(changed, usual) < 20
    monkeypatch.undo()
    mean = lambda module, query, key, value, *_, **__: (query.transpose(1, 2) + value.mean(), None)  # noqa: E731
    monkeypatch.setitem(home.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", mean)
    assert_same(logits(fused, ids), logits(plain, ids))


@pytest.mark.parametrize(
    ("kind", "kv_cache"),
    [
        ("llama", None),
        ("gemma3_text", None),
        ("mistral", None),
        ("gpt_oss", None),
        ("qwen2", "int8"),
        ("mistral", "int8"),
    ],
)
def test_continuous_batching_runs_the_whole_stack_on_the_paged_cache(kind, kv_cache):
    pytest.importorskip("psutil")
    if not hasattr(transformers, "ContinuousBatchingConfig"):
        pytest.skip("this transformers batches continuously only on a GPU")
    if kv_cache and not transformers.__version__.startswith("5.27"):
        pytest.skip("this transformers takes the shape of its paged cache from the config")
    prompts = [[5, 6, 7, 8], [9, 10], [11, 12, 13] * 2, [14, 15, 16] * 2]
    config = transformers.GenerationConfig(**GREEDY | {"max_new_tokens": 12, "min_new_tokens": 0}, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8)  # so prompts meet decoding
    mixed = {"layer_types": ["sliding_attention", "full_attention"]} if kind == "gemma3_text" else {}
    model = tritonq.convert(build(kind, sliding_window=None if kind == "llama" else 8, **mixed), kv_cache=kv_cache)
    with native_calls() as counts:
        results = model.generate_batch(
            prompts, generation_config=config, continuous_batching_config=batching, progress_bar=False
        )
    alone = [model.generate(torch.tensor([ids]), generation_config=config)[0, len(ids) :].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == alone
    if transformers.__version__.startswith("5.27"):  # a prompt's chunk that outruns its window is left to PyTorch
        assert counts.count(4) >= 12
        assert counts[-10:] == [4] * 10


def test_gpt2():
    model = models.gpt2()
    for parameter in model.parameters():
        parameter.add_(0.07 * torch.randn_like(parameter))
    (fused, plain), ids = both(model), models.tokens()
    assert_nothing_is_unknown(fused)
    assert kinds(fused) == {"c_attn": "norm", "c_proj": "residual", "c_fc": "norm+activation"}
    assert_same(logits(fused, ids, **padded(ids)), logits(plain, ids, **padded(ids)))
    assert_same(logits(fused, ids), logits(plain, ids))
    for model in (fused, plain):
        model.set_attn_implementation("eager")
    assert_same(*(model(ids, output_attentions=True).attentions[1] for model in (fused, plain)))


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_bert(device, kind):
    (fused, plain), ids = (
        both(sweep.small_model(kind, transformers.AutoModelForMaskedLM).to(device)),
        models.tokens().to(device),
    )
    assert_nothing_is_unknown(fused)
    assert set(tritonq.report(fused).to_frame().fusions) == {"", "shared", "residual", "activation"}
    for options in ({}, {"attention_mask": padded(ids.cpu())["attention_mask"].to(device)}):
        ours, theirs = (model(ids, output_hidden_states=True, **options) for model in (fused, plain))
        for pair in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
            assert_same(*pair)


def test_vit():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.ViTConfig(image_size=16, patch_size=4, initializer_range=0.1, **sizes)
    (fused, plain), x = both(transformers.ViTModel(config).eval()), torch.randn(2, 3, 16, 16)
    assert_nothing_is_unknown(fused)
    assert set(tritonq.report(fused).to_frame().fusions) == {"", "shared+norm", "residual", "norm+activation"}
    assert_same(fused(x).last_hidden_state, plain(x).last_hidden_state)


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_resnet(device, layer_type):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], layer_type=layer_type)
    (fused, plain), x = (
        both(models.with_statistics(transformers.ResNetModel(config)).to(device)),
        torch.randn(2, 3, 24, 24, device=device),
    )
    assert_nothing_is_unknown(fused)
    rows = tritonq.report(fused).to_frame().query("status == 'int8'")
    assert set(rows.fusions) == {"batch_norm", "batch_norm+activation", "batch_norm+residual+activation"}
    assert_same(*(model(x).last_hidden_state.flatten(1) for model in (fused, plain)))


def test_the_sweep_passes_sound_blocks_and_fails_a_wrong_one(monkeypatch, capsys):
    assert sweep.main(["llama", "bert", "opt"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "3 fused wholly, 1 fused not at all"
    monkeypatch.setitem(tritonq.blocks.parts._ACTIVATIONS, "SiLUActivation", "relu")
    monkeypatch.setitem(tritonq.blocks.parts._ACTIVATIONS, "SiLU", "relu")
    assert sweep.main(["llama"]) == 1


def test_a_plan_that_is_registered_for_a_whole_model_comes_before_ours(monkeypatch):
    monkeypatch.setattr(tritonq.blocks.block, "_registered", [])
    tritonq.register_block(transformers.LlamaModel)(lambda model, step: lambda *args, **kwargs: "registered")
    assert tritonq.convert(build("llama"), smooth=False).model(models.tokens()) == "registered"
