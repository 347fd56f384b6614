"""Decoding on the Triton back end, and what may reach its kernels."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode

import tritonq
from tests import models
from tests.blocks.support import assert_same, both, build, logits, needs_newer, padded
from tests.support import IS_PRETEND, kernels
from tritonq.backends.triton import launch
from tritonq.blocks.planner import Planner
from tritonq.core.config import Epilogue

pytestmark = needs_newer

STATIC = {"cache_implementation": "static", "disable_compile": True}


@pytest.mark.parametrize(
    ("kind", "config", "options", "kv_cache"),
    [
        ("qwen3", {}, {}, None),
        ("qwen2", {}, STATIC, "int8"),
        ("gemma2", {"attn_implementation": "eager", "sliding_window": 5}, STATIC, None),
        ("gpt_oss", {"num_experts_per_tok": 4, "sliding_window": 4}, {}, None),
    ],
)
def test_generate_runs_our_attention_and_gives_what_the_models_own_does(kernel_device, kind, config, options, kv_cache):
    model = tritonq.convert(build(kind, num_hidden_layers=1, **config).to(kernel_device), kv_cache=kv_cache)
    ids, outs = models.tokens(2, 4), []
    options = options | {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "attention_mask": padded(ids)["attention_mask"].to(kernel_device),
    }
    names = kernels(lambda: outs.append(logits(model, ids.to(kernel_device), **options)))
    assert names.count("attention") == 3
    with tritonq.use_backend("reference"):
        assert_same(outs[0], logits(model, ids.to(kernel_device), **options), least=27)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names |= set() if func.is_view else {func.overloadpacket.__name__}
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_with_a_static_cache_a_block_leaves_torch_no_op(cuda, kind, monkeypatch):
    model, ids = tritonq.convert(build(kind, num_hidden_layers=1).to(cuda)), models.tokens(1, 1).to(cuda)
    cache, ops = transformers.StaticCache(model.config, max_cache_len=9), Ops()
    model(ids, past_key_values=cache)
    model.model.layers[0].register_forward_pre_hook(lambda *_: ops.__enter__() and None)
    model.model.layers[0].register_forward_hook(lambda *_: ops.__exit__(None, None, None))
    for _ in range(3):  # the first two make the block's plan
        ops.names.clear()
        model(ids, past_key_values=cache)
    assert {"empty"} <= ops.names <= {"empty", "empty_strided"}
    assert int(cache.layers[0].cumulative_length) == 4


def test_a_graph_of_one_step_decodes_token_after_token(cuda):
    (fused, plain), ids = both(build("llama").to(cuda)), models.tokens(2, 6).to(cuda)
    cache, token, graph = (
        transformers.StaticCache(fused.config, max_cache_len=9),
        ids[:, 2:3].clone(),
        torch.cuda.CUDAGraph(),
    )
    fused(ids[:, :2], past_key_values=cache)
    outs = [fused(token, past_key_values=cache).logits]
    with torch.cuda.graph(graph):
        out = fused(token, past_key_values=cache).logits
    for at in range(3, 6):
        token.copy_(ids[:, at : at + 1])
        graph.replay()
        outs.append(out.clone())
    assert_same(torch.cat(outs, dim=1), plain(ids).logits[:, 2:])


def test_a_prompt_takes_pytorchs_attention_with_no_mask_and_unrepeated_keys(kernel_device, monkeypatch):
    model, seen, real = (
        tritonq.convert(build("llama", num_hidden_layers=1).to(kernel_device)),
        [],
        F.scaled_dot_product_attention,
    )
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *args, **own: seen.append((args[1], own)) or real(*args, **own)
    )
    for cache in (None, transformers.StaticCache(model.config, max_cache_len=30)):
        model(models.tokens(1, 17).to(kernel_device), past_key_values=cache)
    assert [(key.shape[1:3], own["attn_mask"], own["is_causal"]) for key, own in seen] == [((2, 17), None, True)] * 2


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_continuous_batching_runs_on_the_paged_cache(kv_cache, monkeypatch):
    pytest.importorskip("psutil")
    if not transformers.__version__.startswith("5.27"):
        pytest.skip("this transformers has another paged cache")
    monkeypatch.setenv("TRITONQ_BACKEND", "triton")  # the engine has a thread of its own
    model, prompts, real = (
        tritonq.convert(build("llama", num_hidden_layers=1), kv_cache=kv_cache),
        [[5, 6, 7] * 4, [9, 10] * 4],
        launch.launch,
    )
    config, names = transformers.GenerationConfig(do_sample=False, max_new_tokens=3, eos_token_id=-1), []
    monkeypatch.setattr(
        launch, "launch", lambda kernel, *args, **own: names.append(kernel.fn.__name__) or real(kernel, *args, **own)
    )
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    results = model.generate_batch(
        prompts, generation_config=config, continuous_batching_config=batching, progress_bar=False
    )
    assert names[-27:].count("attention_kernel") == 3  # the prompts have more than 16 tokens together, but not each
    with tritonq.use_backend("cpu"):
        alone = [
            model.generate(torch.tensor([ids]), generation_config=config)[0, len(ids) :].tolist() for ids in prompts
        ]
    assert [result.generated_tokens for result in results.values()] == alone


def freed(tensor):
    view = torch.cat([tensor, tensor])[len(tensor) :]  # so that its address is not 0
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("make", [AsyncCollectiveTensor, lambda x: torch._efficientzerotensor(x.shape)])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_residual_without_memory_of_its_own_is_added_by_torch(backend, make, monkeypatch):
    monkeypatch.setattr(AsyncCollectiveTensor, "trigger_wait", lambda self: self.elem)
    layer, x, residual = tritonq.convert(nn.Linear(64, 64)), torch.randn(2, 64), make(torch.randn(2, 64))
    with tritonq.use_backend(backend):
        assert torch.equal(Planner().step(layer, residual=True)(x, residual), layer(x) + residual)


@pytest.mark.parametrize("make", [AsyncCollectiveTensor, freed, lambda x: x.to("meta")])
@pytest.mark.parametrize("name", ["x", "residual", "codes", "scale", "bias", "multiplier", "norm"])
def test_no_argument_without_memory_reaches_a_kernel(name, make, monkeypatch):
    layer = tritonq.nn.Int8Linear.from_float(nn.Linear(64, 64), multiplier=torch.ones(64))
    step = Planner().step(layer, norm=nn.RMSNorm(64, 0.1), residual=True)
    spec, weight, norms = step.as_one_layer()
    tensors = weight._asdict() | {"x": torch.ones(2, 64), "residual": torch.ones(2, 64), "norm": norms.weight}
    tensors[name] = make(tensors[name].detach())
    x, residual, norms = tensors.pop("x"), tensors.pop("residual"), norms._replace(weight=tensors.pop("norm"))
    monkeypatch.setattr(launch.interpreter, "run", lambda *args, **options: pytest.fail("it was launched"))
    with tritonq.use_backend("triton"), pytest.raises(tritonq.TritonqError, match="no memory of its own"):
        tritonq.backends.select(torch.device("cpu")).linear(spec, weight._make(tensors.values()), norms)(x, residual)


def test_nor_does_one_reach_a_single_step():
    x = torch.ones(2, 64, dtype=torch.int8)
    with tritonq.use_backend("triton"), pytest.raises(tritonq.TritonqError, match="no memory of its own"):
        tritonq.backends.select(x.device).matmul(x, x, Epilogue(torch.float32, 1.0, freed(torch.ones(2))))


@pytest.mark.parametrize(("kind", "kv_cache"), [("qwen3", None), ("qwen2", "int8")])
def test_a_compiled_step_on_a_static_cache_keeps_our_attention(kernel_device, kind, kv_cache, monkeypatch):
    if IS_PRETEND:
        pytest.skip("the pretend GPU has no compiler")
    model = tritonq.convert(build(kind, num_hidden_layers=1).to(kernel_device), kv_cache=kv_cache)
    ids, graphs = models.tokens(2, 4).to(kernel_device), []

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def decoded(step):
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        model(ids[:, :2], past_key_values=cache)
        return torch.cat([step(token.clone(), past_key_values=cache).logits for token in ids[:, 2:].split(1, 1)], 1)

    torch.compiler.reset()
    fast = torch.compile(model, backend=compiler, fullgraph=True)
    assert_same(decoded(fast), decoded(model), least=60)
    assert [(code.count("tritonq.attention."), "scaled_dot_product" in code) for code in graphs] == [(1, False)]
    if kv_cache is None:
        monkeypatch.setattr(f"{type(model).__module__}.rotate_half", lambda x: -x)
        assert_same(decoded(fast), decoded(model))
        assert "scaled_dot_product" in graphs[-1]
