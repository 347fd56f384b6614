"""The runs that `convert` makes change neither the model nor the process."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.calibration.scratch import scratch_copy


def rwkv():
    """At its first call in eval mode, it halves the weights of its later blocks in place."""
    config = transformers.RwkvConfig(vocab_size=models.VOCABULARY, hidden_size=64, num_hidden_layers=4, rescale_every=1)
    model = transformers.RwkvForCausalLM(config).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return model


@pytest.mark.parametrize("options", [{}, {"calibration": [torch.arange(24).view(2, 12)]}, {"exclude": "*.output"}])
@pytest.mark.parametrize("was_called", [False, True])
@torch.no_grad()
def test_a_model_that_rescales_its_own_weights_does_so_once(options, was_called):
    model, ids = rwkv(), models.tokens()
    expected = copy.deepcopy(model)(ids).logits
    if was_called:
        model(ids)
    tritonq.convert(model, **options)
    assert isinstance(model.rwkv.blocks[3].feed_forward.value, tritonq.nn.Int8Linear)
    assert sqnr(first := model(ids).logits, expected) > 30
    model.train()(ids)  # which scales them back
    assert torch.equal(model.eval()(ids).logits, first)


@pytest.mark.parametrize("was_called", [False, True])
@pytest.mark.parametrize("save", [tritonq.save, lambda model, folder: model.save_pretrained(folder)])
@torch.no_grad()
def test_such_a_model_is_the_same_after_a_save(save, was_called, tmp_path):
    model, ids = tritonq.convert(rwkv()), models.tokens()
    expected = (model if was_called else copy.deepcopy(model))(ids).logits
    save(model, tmp_path)
    assert torch.equal(tritonq.load(tmp_path)(ids).logits, expected)
    assert torch.equal(model(ids).logits, expected)


WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "through data": lambda tensor: tensor.data.clamp_(-0.01, 0.01),
    "through a view": lambda tensor: tensor.view(-1)[:3].zero_(),
    "by index": lambda tensor: tensor.__setitem__(0, 7),
    "as out": lambda tensor: torch.neg(tensor, out=tensor.data),
    "new data": lambda tensor: setattr(tensor, "data", tensor * 2),
    "foreach": lambda tensor: torch._foreach_add_([tensor], 1),
}


@given(st.lists(st.tuples(st.sampled_from(list(WRITES)), st.integers(0, 5)), min_size=1, max_size=5))
@torch.no_grad()
def test_what_a_trial_writes_is_undone(writes):
    model = nn.Sequential(nn.Linear(4, 4), models.with_statistics(nn.BatchNorm1d(4)))
    before = copy.deepcopy(model.state_dict())
    with scratch_copy(model) as twin:
        tensors = [own for own in twin.state_dict(keep_vars=True).values() if own.is_floating_point()]
        for kind, at in writes:
            WRITES[kind](tensors[at])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_layer_whose_weight_the_model_clamps_stays_float():
    class Clamping(nn.Sequential):
        def forward(self, x):
            self[0].weight.data.clamp_(-0.05, 0.05)
            return super().forward(x)

    model = Clamping(nn.Linear(64, 64), nn.Linear(64, 64))
    with pytest.warns(tritonq.TritonqWarning, match="writes to its weight"):
        tritonq.convert(model, example_inputs=torch.randn(2, 64))
    assert list(tritonq.report(model).to_frame().status) == ["float", "int8"]


def switches():
    from torch._dynamo import eval_frame

    return eval_frame._stance.stance, torch.backends.mha.get_fastpath_enabled(), list(warnings.filters)


def test_two_threads_that_convert_change_no_switch_of_the_process():
    """The first to start is also the first to end, so a switch that each put back would be left changed."""
    first_runs, second_runs, first_ended, seen = threading.Event(), threading.Event(), threading.Event(), []

    def convert(runs, waits_for):
        def pause(*_):
            seen.append(switches())
            runs.set()
            assert waits_for.wait(60)

        model = models.mlp()
        model.register_forward_pre_hook(pause)
        return tritonq.convert(model, calibration=[torch.randn(4, 48)])

    tritonq.convert(models.mlp(), calibration=[torch.randn(4, 48)])  # imports add filters
    before = switches()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(convert, first_runs, second_runs)
        assert first_runs.wait(60)
        second = pool.submit(convert, second_runs, first_ended)
        assert tritonq.report(first.result()).coverage == 1
        first_ended.set()
        assert tritonq.report(second.result()).coverage == 1
    assert all(own == before for own in [*seen, switches()])


class Sampling(nn.Module):
    def forward(self, x):
        x = x + torch.randn_like(x) * torch.rand(()) + torch.empty_like(x).uniform_()
        return nn.functional.dropout(x, 0.25, training=True)


def test_another_threads_random_numbers_never_repeat():
    model, drawn = models.llama(), []

    def draw(*_):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, ()).result())

    model.register_forward_pre_hook(draw)
    batches = [models.tokens()]
    torch.manual_seed(5)
    tritonq.convert(model, calibration=batches, activations="static")
    draw()
    torch.manual_seed(5)
    assert len(drawn) > 3
    assert drawn == [torch.rand(()) for _ in drawn]


def test_a_model_that_samples_draws_from_generators_of_our_own():
    model, x, seen = nn.Sequential(Sampling(), nn.Linear(64, 64)), torch.randn(64, 64), []
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    model[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    tritonq.convert(model, calibration=[x, x], activations="static")
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(seen[0], seen[1])
    assert float((seen[0] == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert float(seen[0].mean()) == pytest.approx(0.5, abs=0.1)
    torch.manual_seed(1)
    tritonq.convert(twin, calibration=[x, x], activations="static")
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_trial_silences_only_its_own_threads_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught, scratch_copy(models.mlp()):
        warnings.warn("the trial's", stacklevel=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(warnings.warn, "another thread's").result()
    assert [str(own.message) for own in caught] == ["another thread's"]
