import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tritonq
from tests import models
from tests.support import kernels, sqnr
from tritonq.conversion import fusing


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def kinds(model):
    rows = tritonq.report(model).to_frame().query("status == 'int8'")
    return dict(zip(rows.name.str.rpartition(".")[2], rows.fusions, strict=True))


def both(model, **options):
    return tritonq.convert(copy.deepcopy(model), **options), tritonq.convert(model, fuse=False, **options)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("options", [{}, {"calibration": [models.tokens()], "activations": "static"}])
def test_a_llama_block_takes_eight_launches(kernel_device, tokens, options):
    model = models.causal("llama", num_hidden_layers=1, max_position_embeddings=128).to(kernel_device)
    (fused, plain), ids = both(model, **options), models.tokens(1, tokens).to(kernel_device)
    product, torch_ops = "decode" if tokens == 1 else "grouped", []
    assert kernels(lambda: fused(ids)) == ["quantize", "shared", "quantize", product] * 2
    assert len(kernels(lambda: plain(ids))) == 14
    assert sqnr(fused(ids).logits, plain(ids).logits) > 45

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            torch_ops.append(getattr(func, "__name__", ""))
            return func(*args, **kwargs or {})

    with Watcher():
        fused(ids)
    assert (torch_ops.count("rsqrt"), torch_ops.count("silu")) == (1, 0)  # only the final norm is left to PyTorch


@pytest.mark.parametrize("kind", models.ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fusions_are_found_and_change_little(kind, dtype):
    model, ids = models.causal(kind).to(dtype), models.tokens(4, 16)
    fused, plain = both(model)
    assert "norm" in next(iter(kinds(fused).values()))
    assert "not fused" not in str(tritonq.report(fused))
    tokens = zip(fused(ids).logits.flatten(0, 1), plain(ids).logits.flatten(0, 1), strict=True)
    assert torch.tensor([sqnr(*pair) for pair in tokens]).median() > (50 if dtype == torch.float32 else 30)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    assert repr(fused) == repr(plain)
    assert not tritonq.report(plain).fusions


def test_gpt2s_layer_norms_and_spelt_out_gelu():
    (fused, plain), ids = both(models.gpt2()), models.tokens()
    assert kinds(fused) == {"c_attn": "norm", "c_proj": "", "c_fc": "norm+activation"}
    assert sqnr(fused(ids).logits, plain(ids).logits) > 45


class Block(nn.Module):
    """Its names say nothing, and its activation is a function."""

    def __init__(self, route):
        super().__init__()
        self.n, self.route = nn.LayerNorm(64), route
        self.a, self.b, self.c, self.d, self.e = (nn.Linear(64, 64, bias=i % 2) for i in range(5))
        self.n.weight.data.normal_(1, 0.3), self.n.bias.data.normal_()

    def forward(self, x, other_way=False):
        return ROUTES[self.route](self, x) if not other_way else ROUTES["other"](self, x)


def gated(self, x):
    h = self.n(x)
    return x + self.c(F.silu(self.a(h)) * self.b(h))


def overwriting(self, x):
    h = self.n(x := x.clone())
    x.neg_()
    return self.a(h)


def changed_between(self, x):
    first = self.a(x := x.clone())
    x[..., :32] = 0
    return first + self.b(x)


def checking(self, x):
    h = self.n(x)
    return self.a(h) if isinstance(h, torch.Tensor) else -self.a(h)


def other(self, x):
    h = self.n(x)
    gate = F.silu(y := self.a(h))
    return self.b(x) + self.c(gate * 2 + y) - h[..., :1] + torch.cat([h, gate], -1).sum() / 99 + self.d(h), h


ROUTES = {
    "gated": gated,
    "five": lambda self, x: self.a(h := self.n(x)) + self.b(h) + self.c(h) + self.d(h) - self.e(h),
    "post-norm": lambda self, x: (h := self.n(x)) + self.b(F.relu(self.a(h), inplace=True)),
    "overwriting": overwriting,
    "changed between": changed_between,
    "checking": checking,
    "other": other,
}


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("gated", {"a": "gate+shared+norm", "b": "shared+norm", "c": "gate"}),
        ("five", dict.fromkeys("abcde", "shared+norm")),
        ("post-norm", {"a": "activation"}),
        ("overwriting", {}),
        ("changed between", {}),
        ("checking", {}),
    ],
)
def test_fusions_follow_the_dataflow_and_the_numbers(device, route, expected):
    x = torch.randn(2, 5, 64, device=device)
    fused, plain = both(Block(route).to(device), example_inputs=x)
    assert {name: own for name, own in kinds(fused).items() if own} == expected
    assert ("the result changes" in str(tritonq.report(fused))) == (not expected)
    assert sqnr(fused(x), plain(x)) > 45
    assert fused(x[:0]).shape == (0, 5, 64)


def test_a_branch_that_was_not_traced_is_still_right():
    x = torch.randn(2, 5, 64)
    fused, plain = both(Block("gated"), example_inputs=x)
    for actual, expected in zip(fused(x, other_way=True), plain(x, other_way=True), strict=True):
        assert type(actual) is torch.Tensor
        assert sqnr(actual, expected) > 45


def test_a_member_called_on_its_own_is_itself():
    (fused, plain), x = both(models.causal("llama")), torch.randn(3, 64)
    for name in ("input_layernorm", "self_attn.k_proj", "mlp.act_fn", "mlp.gate_proj"):
        assert torch.equal(*(model.model.layers[0].get_submodule(name)(x) for model in (fused, plain)))


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp.act_fn", "mlp.down_proj"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_sees_tensors_and_has_its_effect(name, when):
    model, ids, seen = models.causal("llama"), models.tokens(), []

    def hook(module, args, kwargs, out):
        seen.extend(type(value) for value in (*args, kwargs.get("hidden_states", *args[:1])))
        return (out[0] * 3, *out[1:]) if isinstance(out, tuple) else out * 3

    def hooked(model):
        return model.model.layers[0].get_submodule(name).register_forward_hook(hook, with_kwargs=True)

    if when == "before":
        hooked(model)
    fused, plain = both(model)
    count = len(tritonq.report(fused).fusions)
    handles = [hooked(each) for each in (fused, plain) if when == "after"]
    assert sqnr(fused(ids).logits, plain(ids).logits) > 45
    assert set(seen) == {torch.Tensor}
    assert len(tritonq.report(fused).fusions) < 10
    for handle in handles:
        assert "hooked, wrapped or changed" in str(tritonq.report(fused)) or handle is handles[1]
        handle.remove()
    assert len(tritonq.report(fused).fusions) == count


def test_a_float_member_leaves_the_others_to_share():
    (fused, plain), ids = both(models.causal("llama"), exclude="*.k_proj"), models.tokens()
    assert kinds(fused)["q_proj"] == kinds(fused)["v_proj"] == "shared"
    assert sqnr(fused(ids).logits, plain(ids).logits) > 45


def test_members_that_are_loaded_with_different_multipliers_stop_sharing():
    model, ids = models.causal("llama"), models.tokens()
    other = tritonq.convert(copy.deepcopy(model), calibration=[ids], include="*.k_proj")
    tritonq.convert(other, fuse=False)
    tritonq.convert(model).load_state_dict(other.state_dict())
    assert "shared" not in kinds(model)["k_proj"]
    assert sqnr(model(ids).logits, other(ids).logits) > 45


def test_nothing_is_kept_between_calls_even_after_an_error():
    model, x = tritonq.convert(Block("gated"), example_inputs=torch.randn(2, 64)), torch.randn(2, 64)
    expected = model(x)
    model.b._plainly = model.c._steps = lambda x: (_ for _ in ()).throw(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    del model.b._plainly, model.c._steps
    assert type(model.n(x)) is torch.Tensor
    gc.disable()
    try:
        reference = weakref.ref(y := x.clone())
        assert torch.equal(model(y), expected)
        del y
        assert reference() is None
    finally:
        gc.enable()


def test_threads_do_not_meet():
    """Both are inside the block, between its two sharing layers, at once, and with the very same tensor."""
    barrier, results, x = threading.Barrier(1), {}, torch.randn(4, 64)
    ROUTES["waiting"] = lambda self, x: (self.a(h := self.n(x)), barrier.wait(60), self.b(h))[::2]
    model = tritonq.convert(Block("waiting"), example_inputs=x)
    inputs, barrier = [x, -x], threading.Barrier(2)
    assert kinds(model)["b"] == "shared+norm"

    def work(number):
        with torch.no_grad():
            results[number] = model(inputs[number])

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    barrier = threading.Barrier(1)
    torch.testing.assert_close([results[0], results[1]], [model(x), model(-x)], rtol=0, atol=0)


def test_copies_stay_fused_and_gradients_run_unfused():
    (fused, plain), ids = both(models.causal("llama")), models.tokens()
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert tritonq.report(twin).fusions == tritonq.report(fused).fusions
        assert torch.equal(twin(ids).logits, fused(ids).logits)
    with torch.enable_grad():
        grads = (torch.autograd.grad(m(ids, labels=ids).loss, m.model.embed_tokens.weight)[0] for m in (fused, plain))
        assert torch.equal(*grads)


def test_a_check_that_fails_leaves_the_model_converted_and_says_so(monkeypatch):
    monkeypatch.setattr(fusing._Examiner, "survivors", lambda *_: 1 / 0)
    with pytest.warns(tritonq.TritonqWarning, match="could not be checked: division"):
        model = tritonq.convert(Block("gated"), example_inputs=torch.randn(2, 64))
    assert (type(model), tritonq.report(model).coverage, tritonq.report(model).fusions) == (Block, 1, [])


def test_checking_runs_a_deep_owner_no_more_often_than_a_shallow_one(monkeypatch):
    monkeypatch.setattr("tritonq.conversion.fusing.typical_error", lambda *_: 1.0)  # every try fails

    def runs(depth):
        calls = []

        class Stack(nn.Sequential):
            def forward(self, x):
                calls.append(None)
                return super().forward(x)

        model = Stack(*(layer for _ in range(depth) for layer in (nn.LayerNorm(64), nn.Linear(64, 64)))).eval()
        tritonq.convert(model, example_inputs=torch.randn(4, 64))
        assert not tritonq.report(model).fusions
        return len(calls)

    assert 12 < runs(12) == runs(48)


def test_tensors_that_are_plain_attributes_as_in_data_parallels_replicas():
    x = torch.randn(2, 64)
    model = tritonq.convert(Block("gated"), example_inputs=x)
    expected = model(x)
    for module, name in ((model.n, "weight"), (model.n, "bias"), (model.b, "bias")):
        vars(module)[name] = module._parameters.pop(name).data
    assert torch.equal(model(x), expected)


def test_a_norm_that_is_reparametrized_later_runs_with_its_new_weight():
    x = torch.randn(2, 64)
    fused, plain = both(Block("gated"), example_inputs=x)
    for model in (fused, plain):
        nn.utils.parametrize.register_parametrization(model.n, "weight", nn.Softsign())
    assert sqnr(fused(x) - x, plain(x) - x) > 45


def test_each_block_of_a_decoder_shares_its_own_reading_of_the_encoder():
    sizes = {"d_model": 64, "vocab_size": 96, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1}
    model = tritonq.convert(transformers.BartModel(transformers.BartConfig(decoder_layers=4, **sizes)).eval())
    lines = [line for line in tritonq.report(model).fusions if "k_proj, v_proj" in line and "q_proj" not in line]
    assert [line.partition(":")[0] for line in lines] == [f"decoder.layers.{i}.encoder_attn" for i in range(4)]


@pytest.mark.parametrize("kind", ["two towers", "image to text"])
def test_a_model_that_is_made_of_two_needs_no_example(kind):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = sizes | {"image_size": 16, "patch_size": 8}, sizes | {"vocab_size": 96}
    if kind == "two towers":
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    else:
        parts = transformers.ViTConfig(**vision), transformers.BertConfig(**text)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
        model = transformers.VisionEncoderDecoderModel(config)
    fusions = tritonq.report(tritonq.convert(model.eval())).fusions
    assert len({line.partition(".")[0] for line in fusions if "share" in line}) == 2
