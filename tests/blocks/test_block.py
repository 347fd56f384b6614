"""A block computes what its own code says, with its modules as they are now."""

import copy
import functools
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import tritonq
from tests import models
from tests.blocks.support import assert_same, both, kinds
from tests.tools.sweep import worst_sqnr
from tritonq.core.weight import concatenated


def llama(**options):
    return models.causal("llama", initializer_range=0.08, **options)


class Unknown(nn.Module):
    """It reads its tensors at particular times, and has a branch that `convert` does not see."""

    def __init__(self):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, late=False):
        x = x.clone()
        h, first = self.norm(x), self.a(x)
        if late:
            x[:, 0] = 0
        return first + self.b(x) + self.a(h), h


def test_an_unknown_forward_runs_as_it_is_and_the_report_says_so():
    x = torch.randn(5, 64)
    fused, plain = both(Unknown(), example_inputs=x)
    assert type(fused) is Unknown
    assert "not fused in Unknown: Unknown has a forward that tritonq does not know" in str(tritonq.report(fused))
    torch.testing.assert_close(fused(x, late=True), plain(x, late=True), rtol=0, atol=0)


def doubled(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: 2 * forward(*args, **kwargs))


def swap_data(tensor, factor):
    tensor.data = tensor.data * factor


def computed_bias(layer):
    layer.bias = nn.Parameter(torch.ones(64))
    nn.utils.parametrize.register_parametrization(layer, "bias", nn.Tanh())


CHANGES = {
    "epsilon": lambda block: setattr(block.input_layernorm, "variance_epsilon", 1.0),
    "scaling": lambda block: setattr(block.self_attn, "scaling", 3.0),
    "a weight in place": lambda block: block.post_attention_layernorm.weight.mul_(3),
    "a weight's data": lambda block: swap_data(block.input_layernorm.weight, -1),
    "a scale's data": lambda block: swap_data(block.self_attn.v_proj.weight_scale, 4),
    "a scale in place": lambda block: block.mlp.up_proj.weight_scale.mul_(4),
    "new codes": lambda block: setattr(block.mlp.gate_proj, "codes", -block.mlp.gate_proj.codes),
    "strided codes": lambda block: setattr(block.self_attn.o_proj.codes, "data", block.self_attn.o_proj.codes.T),
    "a new bias": lambda block: setattr(block.self_attn.v_proj, "bias", nn.Parameter(torch.ones(32))),
    "another activation": lambda block: setattr(block.mlp, "act_fn", nn.Tanh()),
    "an unknown activation": lambda block: setattr(block.mlp, "act_fn", nn.Softplus()),
    "another norm": lambda block: setattr(block, "input_layernorm", nn.Identity()),
    "a float layer": lambda block: setattr(block.mlp, "up_proj", nn.Linear(64, 160)),
    "a hook": lambda block: block.self_attn.v_proj.register_forward_hook(lambda module, args, out: 3 * out),
    "a pre-hook": lambda block: block.mlp.register_forward_pre_hook(lambda module, args: -args[0]),
    "a hook on attention": lambda block: block.self_attn.register_forward_hook(
        lambda module, args, out: (-out[0], None)
    ),
    "a patch": lambda block: setattr(block.mlp.act_fn, "forward", torch.cos),
    "a parametrization": lambda block: nn.utils.parametrize.register_parametrization(
        block.input_layernorm, "weight", nn.Softsign()
    ),
    "a computed bias": lambda block: computed_bias(block.self_attn.o_proj),
    "another dtype": lambda block: (block.mlp.bfloat16(), block.input_layernorm.half().weight.neg_()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_convert_has_its_effect(change):
    (fused, plain), ids = both(llama()), models.tokens()
    before, others = (
        [fused(own).logits for own in (ids, ids, ids[:, :1], ids)][-1],
        [line for line in tritonq.report(fused).fusions if ".1:" in line],
    )
    for model in (fused, plain):
        torch.manual_seed(0)
        change(model.model.layers[0])
    for own in (ids, ids[:, :1]) * 2:
        assert_same(fused(own).logits, plain(own).logits)
    assert worst_sqnr(fused(ids).logits, before) < 25
    assert [line for line in tritonq.report(fused).fusions if ".1:" in line] == others


@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "input_layernorm", "mlp.down_proj", ""])
def test_a_class_that_is_patched_after_convert_is_called(monkeypatch, name):
    (fused, plain), ids = both(llama()), models.tokens(2, 8)  # a longer prompt's attention would round to int16
    before, kind = [fused(ids).logits for _ in range(3)][-1], type(plain.model.layers[0].get_submodule(name))
    monkeypatch.setattr(kind, "forward", doubled(kind.forward))
    assert_same(fused(ids).logits, plain(ids).logits)
    assert worst_sqnr(fused(ids).logits, before) < 25


def test_a_hook_is_reported_and_once_it_is_removed_the_block_fuses_again():
    model = llama()
    handle = model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *_: None)
    tritonq.convert(model)
    assert "not fused in model.layers.*: self_attn.k_proj is hooked" in str(tritonq.report(model))
    handle.remove()
    assert "not fused" not in str(tritonq.report(model))


def test_gradients_autocast_and_global_hooks_see_every_module():
    (fused, plain), ids = both(llama()), models.tokens()
    with torch.enable_grad():
        grads = (torch.autograd.grad(m(ids, labels=ids).loss, m.model.embed_tokens.weight)[0] for m in (fused, plain))
        assert torch.equal(*grads)
    with torch.autocast("cpu"):
        assert torch.equal(fused(ids).logits, plain(ids).logits)
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, out: -out if isinstance(module, nn.Linear) else None
    ):
        assert torch.equal(fused(ids).logits, plain(ids).logits)


def test_layers_with_different_multipliers_stop_sharing():
    model, ids = llama(), models.tokens()
    other = tritonq.convert(tritonq.convert(copy.deepcopy(model), calibration=[ids], include="*.k_proj"), fuse=False)
    tritonq.convert(model)(ids), model(ids)
    model.load_state_dict(other.state_dict())
    assert "k_proj quantizes its input in another way" in str(tritonq.report(model))
    assert_same(model(ids).logits, other(ids).logits)


def through_torch(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        through_torch,
        lambda model: model._apply(torch.clone),
    ],
)
def test_a_group_has_one_buffer_after_copies_and_moves(copied):
    model, ids = tritonq.convert(llama(attention_bias=True)), models.tokens()
    expected, fusions = [model(ids).logits for _ in range(3)][-1], tritonq.report(model).fusions
    twin = copied(model)
    layers = [twin.model.layers[1].self_attn.get_submodule(f"{name}_proj") for name in "qkv"]
    whole = concatenated([layer.quantized_weight() for layer in layers])
    assert whole.codes.data_ptr() == layers[0].codes.data_ptr()
    assert torch.equal(whole.bias, torch.cat([layer.bias for layer in layers]))
    assert tritonq.report(twin).fusions == fusions
    assert torch.equal(twin(ids).logits, expected)


def test_one_buffer_looks_like_separate_tensors_to_other_tools(tmp_path):
    fused, plain = both(llama())
    safetensors.torch.save_model(fused, tmp_path / "model")
    assert safetensors.torch.load_file(tmp_path / "model").keys() == plain.state_dict().keys()
    assert len(pickle.dumps(fused)) < 1.02 * len(pickle.dumps(plain))


def test_nothing_keeps_weights_alive():
    model, ids = tritonq.convert(llama(), include="*"), models.tokens()
    model(ids), model(ids), model(ids)
    gc.disable()
    try:
        for drop in (lambda: model._apply(torch.clone), lambda: model._modules.clear()):
            model(ids), model(ids)
            held = [
                weakref.ref(own.codes.untyped_storage()) for own in (model.lm_head, model.model.layers[0].mlp.up_proj)
            ]
            drop()
            assert [storage() for storage in held] == [None, None]
    finally:
        gc.enable()


def test_a_replica_with_other_weights_does_not_use_the_originals():
    layer, x = tritonq.convert(nn.Linear(64, 8, bias=False)), torch.randn(2, 64)
    expected = [layer(x) for _ in range(3)][-1]
    replica = layer._replicate_for_data_parallel()
    replica._buffers["codes"], replica.bias = -layer.codes, None
    assert torch.equal(replica(x), -expected)
    assert torch.equal(torch.func.functional_call(layer, {"codes": -layer.codes}, x), -expected)
    assert torch.equal(layer(x), expected)


def test_weights_that_are_swapped_in_the_middle_of_a_call_are_not_read_after_they_are_freed():
    model, x = tritonq.convert(nn.Sequential(nn.Softplus(), nn.Linear(64, 64), nn.ReLU())), torch.randn(2, 64)
    model(x), model(x)
    old = weakref.ref(model[1].codes.untyped_storage())

    def swap(*_):
        swap_data(model[1].codes, -1)
        alive.append(old() is not None)

    alive, handle = [], model[0].register_forward_hook(swap)
    model(x), handle.remove()
    assert alive == [True]
    assert torch.equal(model(x), model[1](model[0](x)).relu())
    assert old() is None


def test_threads_do_not_meet():
    model, inputs = tritonq.convert(llama()), [models.tokens(2, length) for length in (1, 5, 12, 30)]

    def work(ids):
        return model.generate(ids, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)

    torch.testing.assert_close(list(ThreadPoolExecutor(4).map(work, inputs * 3)), list(map(work, inputs)) * 3)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.RMSNorm(64, eps=0.1), nn.SiLU()
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(self.act(self.gate(h)) * self.up(h))


@tritonq.register_block(Gated)
def plan_gated(block, step):
    up, down = step(block.gate, block.up, norm=block.norm), step(block.down, gate=block.act, residual=True)
    return lambda block, x: down(up(x), x)


class Overriding(Gated):
    def forward(self, x):
        return F.relu(super().forward(x))


def test_a_registered_block(device):
    (fused, plain), x = both(Gated().to(device)), torch.randn(2, 5, 64, device=device)
    assert kinds(fused) == {"gate": "shared+norm", "up": "shared+norm", "down": "gate+residual"}
    assert_same(fused(x) - x, plain(x) - x)
    assert_same(fused(x[:, ::2].transpose(0, 1)), plain(x[:, ::2].transpose(0, 1)))
    assert fused(x[:0]).shape == (0, 5, 64)
    assert not tritonq.report(tritonq.convert(Overriding())).fusions


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_an_input_that_the_fused_call_cannot_take_goes_through_the_modules():
    fused, plain = both(Gated())
    assert torch.equal(fused(x := torch.randn(3, 64).bfloat16()), plain(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fused(torch.randn(3, 65))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_in_a_sequence_is_called():
    fused, plain = both(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), torch.jit.script(nn.Tanh())))
    assert len(tritonq.report(fused).fusions) == 1
    assert all(torch.equal(fused(x), plain(x)) for x in torch.randn(3, 2, 64))


def test_only_a_module_class_can_be_registered():
    with pytest.raises(tritonq.TritonqError, match="takes a subclass"):
        tritonq.register_block(Gated())


@pytest.mark.parametrize("kind", ["llama", "channels last"])
def test_a_block_is_planned_only_for_its_first_two_calls(monkeypatch, kind):
    image = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(memory_format=torch.channels_last).eval()
    model, x = (llama(), models.tokens()) if kind == "llama" else (image, torch.randn(1, 8, 5, 5))
    tritonq.convert(model, include="*")(x), model(x)
    monkeypatch.setattr(tritonq.nn.plans, "_FirstCall", None)
    monkeypatch.setattr(tritonq.blocks.block, "Planner", None)
    torch.testing.assert_close(model(x)[0], model(x)[0])
