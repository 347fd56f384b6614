import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.calibration.channels import Channels
from tritonq.calibration.smoothing import Columns, by_levels
from tritonq.nn.layer import int8_layers


def smoothed(model):
    return tritonq.report(model).to_frame().query("status == 'int8'").alpha.notna()


def reasons(model):
    return set(tritonq.report(model).to_frame().query("status == 'int8'").reason)


@given(seed=st.integers(0, 999), channel=st.integers(0, 159))
@torch.no_grad()
def test_a_huge_channel_is_tamed(seed, channel):
    torch.manual_seed(seed)
    model, ids = models.llama(num_hidden_layers=1), models.tokens()
    model.model.layers[0].mlp.up_proj.weight[channel] *= 1000
    model.model.layers[0].mlp.down_proj.weight[:, channel] /= 1000
    default, plain = (tritonq.convert(copy.deepcopy(model), smooth=smooth)(ids).logits for smooth in (True, False))
    assert sqnr(default, model(ids).logits) > 33 > sqnr(plain, model(ids).logits)


def test_it_is_repeatable_and_leaves_no_trace(capsys):
    model, calls = models.llama(attention_dropout=0.5).train(), []
    twin = copy.deepcopy(model)
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    tritonq.convert(model)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    torch.testing.assert_close(tritonq.convert(twin).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert (calls, model.training, capsys.readouterr().err) == ([], True, "")
    assert "made-up token ids" in str(tritonq.report(model))


def plain_model(rows=96):
    return nn.Sequential(nn.Embedding(rows, 64), nn.Linear(64, 8))


def bert():
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16}
    return transformers.BertModel(transformers.BertConfig(vocab_size=96, **sizes))


@pytest.mark.parametrize(
    "build", [models.gpt2, models.t5, bert, plain_model, lambda: nn.ModuleList([models.llama(), bert()])]
)
def test_any_model_that_takes_token_ids_is_smoothed(build):
    assert smoothed(tritonq.convert(build())).all()


@pytest.mark.parametrize("options", [{"smooth": False}, {"rotate": False}, {"smooth": False, "calibration": "self"}])
def test_it_can_be_turned_off(options):
    model = tritonq.convert(models.llama(), **options)
    assert not any(layer.is_smoothed for layer in int8_layers(model).values())
    assert not any("smooth" in reason for reason in reasons(model))


class Positions(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words, self.places, self.layer = words, nn.Embedding(4, 64), nn.Linear(64, 8)

    def forward(self, x):
        return self.layer(self.words(x) + self.places(torch.arange(x.shape[1])))


def overflowing():
    model = plain_model()
    model[0].weight.data[:, 0] = torch.inf
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [(lambda: Positions(nn.Embedding(96, 64)), "has only 4 rows"), (overflowing, "NaN or infinity")],
)
def test_a_model_that_fails_on_them_converts_unsmoothed_and_says_why(build, reason):
    model = tritonq.convert(build())
    assert not smoothed(model).any()
    assert reason in reasons(model).pop()


def test_a_model_that_takes_floats_is_not_run_on_token_ids():
    class Features(Positions):
        def forward(self, x):
            return self.layer(x.float().mean() + self.places.weight)

    assert not smoothed(tritonq.convert(Features(None))).any()
    assert reasons(tritonq.convert(models.mlp())) == {""}


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@torch.no_grad()
def test_state_dicts_load_between_smoothed_and_unsmoothed_models(kind):
    ids = models.tokens()
    for smooth in (False, True):
        source, target = (
            tritonq.convert(models.causal(kind), smooth=smooth),
            tritonq.convert(models.causal(kind), smooth=not smooth),
        )
        for _ in range(2):  # the second call keeps a plan
            target(ids)
        target.load_state_dict(source.state_dict())
        assert torch.equal(target(ids).logits, source(ids).logits)


@given(seed=st.integers(0, 999), rows=st.integers(0, 4))
def test_a_few_tokens_do_not_mislead_an_expert(seed, rows):
    """Its neurons are all alike, and each token excites a few of them. The best multiplier is then flat."""
    torch.manual_seed(seed)
    channels, flat = Channels(2, 256), Columns(torch.ones(2, 256), torch.ones(2, 256))
    for expert, count in enumerate((rows, 64)):
        if count:
            channels.add(nn.functional.silu(torch.randn(count, 256)) * torch.randn(count, 256), expert)
    multiplier = by_levels(channels, flat).multiplier[0]
    assert multiplier.square().mean() * multiplier.square().reciprocal().mean() < 1.03  # the noise over the least


@torch.no_grad()
def test_only_narrowing_layers_rotate_in_wide_blocks_and_only_in_our_format(tmp_path):
    original, ids = models.llama(hidden_size=256, intermediate_size=512, num_hidden_layers=1), models.tokens()
    model = tritonq.convert(copy.deepcopy(original))
    assert tritonq.report(model).to_frame().rotation.tolist() == [64, 64, 64, 256, 64, 64, 256, 0]
    assert sqnr(expected := model(ids).logits, original(ids).logits) > 33
    assert torch.equal(
        torch.export.export(model.model.layers[0].mlp, (x := torch.randn(3, 256),)).module()(x),
        model.model.layers[0].mlp(x),
    )
    tritonq.save(model, tmp_path)
    assert torch.equal(tritonq.load(tmp_path)(ids).logits, expected)
    earlier = tritonq.convert(copy.deepcopy(original), smooth=False)
    model.load_state_dict(earlier.state_dict())
    assert torch.equal(model(ids).logits, earlier(ids).logits)
    portable = tritonq.convert(original, format="compressed-tensors-rotated")
    assert {*tritonq.report(portable).to_frame().rotation, *tritonq.report(earlier).to_frame().rotation} == {0, 64}
