"""An option or a stored tensor that is changed after `convert` takes effect, or the change raises."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr

OPTIONS = {
    "padding_mode": st.sampled_from(["zeros", "circular", "reflect", "replicate"]),
    "stride": st.sampled_from([(1, 1), (2, 1), (2, 2)]),
    "dilation": st.sampled_from([(1, 1), (2, 2)]),
    "padding": st.sampled_from([(0, 0), (2, 1)]),
}


def stack(**options):
    torch.manual_seed(0)
    return models.with_statistics(
        nn.Sequential(nn.Conv2d(64, 32, 3, **{"padding": 1} | options), nn.BatchNorm2d(32), nn.ReLU())
    )


@given(st.fixed_dictionaries({}, optional=OPTIONS))
@torch.no_grad()
def test_a_convolutions_options_take_effect_also_once_it_has_run_fused(options):
    model, x = tritonq.convert(stack()), torch.randn(2, 64, 9, 9)
    for _ in range(3):
        model(x)
    for name, value in options.items():
        setattr(model[0], name, value)
    assert tritonq.report(model).fusions
    assert torch.equal(model(x), tritonq.convert(stack(**options))(x))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("kernel_size", (1, 1), "kernel_size cannot change"),
        ("groups", 2, "groups cannot change"),
        ("padding_mode", "mirror", "padding_mode must be"),
        ("stride", (0, 1), "must be positive"),
        ("_conv_forward", print, "would ignore"),
        ("weight", torch.zeros(32, 64, 3, 3), "cannot be replaced"),
    ],
)
def test_an_option_that_cannot_take_effect_raises_and_changes_nothing(name, value, cause):
    model, x = tritonq.convert(stack()), torch.randn(2, 64, 9, 9)
    expected = model(x)
    with pytest.raises(tritonq.TritonqError, match=cause):
        setattr(model[0], name, value)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["codes", "weight_scale", "multiplier", "bias", "input_scale"])
@pytest.mark.parametrize("how", ["in place", "through data", "new data", "swapped"])
@pytest.mark.parametrize(("at", "fuse"), [(0, True), (2, True), (2, False)])
@torch.no_grad()
def test_an_edited_tensor_counts_as_it_would_after_a_load(name, how, at, fuse):
    x = torch.randn(5, 48) + 1
    model = tritonq.convert(models.mlp(), calibration=[torch.randn(64, 48) + 1], activations="static", fuse=fuse)
    if getattr(model[at], name) is None:
        assert any("hands the next layer int8" in line for line in tritonq.report(model).fusions)
        return
    loaded, before = copy.deepcopy(model), [model(x) for _ in range(3)][-1]
    old = getattr(model[at], name)
    new = old / 2 if old.is_floating_point() else old // 2 + 9
    if how == "swapped":
        setattr(model[at], name, nn.Parameter(new) if name == "bias" else new)
    elif how == "new data":
        old.data = new
    else:
        (old if how == "in place" else old.data).copy_(new)
    actual = model(x)
    loaded.load_state_dict(model.state_dict())
    assert sqnr(actual, before) < 40
    assert torch.equal(actual, loaded(x))


@pytest.mark.parametrize("name", ["multiplier", "rotation"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_pytorch_does_not_count_reaches_one_layer_of_a_group(name, mode):
    model, ids = tritonq.convert(models.causal("llama", initializer_range=0.1)), models.tokens(1, 4)
    with mode():
        loaded, before = copy.deepcopy(model), [model(ids).logits for _ in range(3)][-1]
        getattr(model.model.layers[0].self_attn.v_proj, name).data.mul_(3 if name == "multiplier" else 0)
        actual = model(ids).logits
        loaded.load_state_dict(model.state_dict())
        assert sqnr(actual, before) < 20
        assert torch.equal(actual, loaded(ids).logits)


@given(st.floats(0.01, 100))
@torch.no_grad()
def test_a_weight_can_be_rescaled_in_place(factor):
    layer, x = tritonq.convert(nn.Sequential(nn.Linear(64, 16, bias=False)))[0], torch.randn(3, 64)
    before = layer(x)
    layer.weight *= factor
    assert sqnr(layer(x), factor * before) > 100
    layer.weight.data.div_(factor)
    assert sqnr(layer(x), before) > 100
