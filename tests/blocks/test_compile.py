import copy

import pytest
import torch
import transformers
from torch import nn

import tritonq
from tests import models
from tests.blocks.test_block import Gated
from tests.support import IS_PRETEND, sqnr
from tests.tools import sweep

ONE_BLOCK = {"num_hidden_layers": 1, "max_position_embeddings": 512}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def ours(graph):
    names = (str(node.target) for node in graph.nodes if node.op == "call_function")
    return [name.split(".")[1] for name in names if name.startswith("tritonq.")]


def compiled(model, graphs):
    def backend(graph, inputs):
        seen = copy.deepcopy(graph.graph)
        result = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # it may ask for the trace to start again
        graphs.append(seen)
        return result

    return torch.compile(model, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize(
    ("build", "block"),
    [
        (lambda: models.causal("llama", **ONE_BLOCK), ["linear"] * 4),
        (lambda: models.causal("opt", **ONE_BLOCK), ["linear"] * 6),
        (lambda: models.causal("mixtral", **ONE_BLOCK), ["linear", "linear", "experts", "experts"]),
        (lambda: models.causal("qwen3", **ONE_BLOCK), ["linear"] * 4),
        (lambda: models.gpt2(), ["linear"] * 8),
    ],
)
def test_one_fused_graph_serves_every_length(build, block):
    model, graphs = tritonq.convert(build()), []
    fast = compiled(model, graphs)
    inputs = [models.tokens(3, length) for length in (5, 40, 300)]
    outputs = [fast(ids, use_cache=False).logits for ids in inputs]
    assert [ours(graph) for graph in graphs] == [block]
    assert all(sqnr(out, model(ids).logits) > 45 for out, ids in zip(outputs, inputs, strict=True))


def test_t5_reads_its_weights_dtype_without_a_graph_break():
    model, ids, graphs = tritonq.convert(models.t5()), models.tokens(2, 8), []
    out = compiled(model, graphs)(ids, decoder_input_ids=ids, use_cache=False).logits
    assert sqnr(out, model(ids, decoder_input_ids=ids).logits) > 45


@pytest.mark.parametrize("kind", ["bert", "resnet"])
def test_encoders_compile_whole(kind):
    if kind == "bert":
        model, x = sweep.small_model("bert", transformers.AutoModelForMaskedLM).bert, models.tokens()
    else:
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1])
        model, x = models.with_statistics(transformers.ResNetModel(config)), torch.randn(2, 3, 16, 16)
    out = compiled(tritonq.convert(model), graphs := [])(x).last_hidden_state
    assert set(ours(graphs[0])) == {"linear" if kind == "bert" else "conv"}
    assert sqnr(out, model(x).last_hidden_state) > 45


def chain():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval()


@pytest.mark.filterwarnings("ignore:calibration never reached")
@pytest.mark.parametrize(("build", "count"), [(lambda: Gated(), 2), (chain, 3), (encoder, 6)])
def test_functions_chains_and_attention_compile_and_export(build, count):
    x, graphs = torch.randn(3, 50, 64), []
    model = tritonq.convert(build(), calibration=[x], activations="static")
    assert sqnr(compiled(model, graphs)(x), model(x)) > 45
    program = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    assert len(ours(graphs[0])) == count
    assert ours(graphs[0]) == ours(program.graph)
    assert sqnr(program.module()(x[:, :7]), model(x[:, :7])) > 45


def test_a_language_model_exports(tmp_path):
    model, ids = tritonq.convert(models.causal("llama")), models.tokens()
    options = {"use_cache": False, "return_dict": False}
    torch.export.save(torch.export.export(model, (ids,), options), tmp_path / "model.pt2")
    assert sqnr(torch.export.load(tmp_path / "model.pt2").module()(ids, **options)[0], model(ids).logits) > 45


def test_a_hook_that_is_added_later_is_not_lost_in_the_compiled_model():
    x = torch.randn(3, 64)
    model = tritonq.convert(Gated(), example_inputs=x)
    model.up.register_forward_hook(lambda module, args, out: 0 * out)
    assert torch.equal(compiled(model, [])(x), x + model.down(torch.zeros(3, 96)))


def test_generate_with_a_static_cache_compiles_its_step_once():
    model, ids, graphs = tritonq.convert(models.causal("llama", **ONE_BLOCK)), models.tokens(), []
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(ids, **options)
    model.forward = compiled(model.forward, graphs)
    assert torch.equal(model.generate(ids, cache_implementation="static", **options), expected)
    assert len(graphs) == 2  # the prompt, and one token


@torch.no_grad()
def test_generate_under_cuda_graphs(cuda):
    """The eager model scores the same tokens. Its own could differ after a near-tie."""
    model, ids = tritonq.convert(models.causal("llama").to(cuda)), models.tokens().to(cuda)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(ids), "output_logits": True, "return_dict_in_generate": True}
    counters = torch._dynamo.utils.counters
    counters.clear()
    out = model.generate(ids, cache_implementation="static", disable_compile=IS_PRETEND, **options)
    assert sqnr(torch.stack(out.logits, dim=1), model(out.sequences[:, :-1]).logits[:, -8:]) > 30
    assert IS_PRETEND or counters["stats"]["unique_graphs"]
    assert not counters["inductor"]["cudagraph_skips"]
