import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.nn import Int8Linear


def test_it_describes_the_float_weight_without_a_warning():
    weight = Int8Linear.from_float(nn.Linear(100, 24)).half().weight
    assert isinstance(weight, torch.Tensor)
    assert (weight.dtype, weight.device.type, weight.shape, weight.size(1)) == (torch.float16, "cpu", (24, 100), 100)


@pytest.mark.parametrize(
    "use", [lambda w: w @ torch.ones(100), lambda w: w.T + 1, lambda w: torch.cat([w, w]), lambda w: w.data[3] * 2]
)
def test_its_values_come_with_a_warning(use):
    original = nn.Linear(100, 24)
    layer = Int8Linear.from_float(original, multiplier=torch.rand(100) + 0.5)
    with pytest.warns(tritonq.TritonqWarning, match="runs in float"):
        assert sqnr(use(layer.weight), use(original.weight)) > 35


def test_conv1d_keeps_its_orientation():
    original = models.gpt2().transformer.h[0].mlp.c_fc
    with pytest.warns(tritonq.TritonqWarning):
        assert sqnr(Int8Linear.from_float(original).weight.clone(), original.weight) > 40


@pytest.mark.parametrize(
    "write",
    [
        "w.zero_()",
        "w.data += 1",
        "w.data = torch.ones(4, 4)",
        "w[0] = 1",
        "nn.init.normal_(w)",
        "torch.neg(torch.ones(4, 4), out=w)",
    ],
)
def test_a_write_raises(write):
    with pytest.raises(tritonq.TritonqError, match="cannot be written"):
        exec(write, {"w": Int8Linear.from_float(nn.Linear(4, 4)).weight, "torch": torch, "nn": nn})


@pytest.mark.filterwarnings("ignore:the weight of")
@pytest.mark.parametrize(
    "write", ["w[0].mul_(2)", "w.T.add_(2)", "w.view(-1)[3] = 1", "w.float().data.add_(1)", "w.chunk(2)[1].zero_()"]
)
def test_a_write_through_a_view_raises(write):
    test_a_write_raises(write)


def test_freezing_is_harmless():
    layer = Int8Linear.from_float(nn.Linear(4, 4))
    layer.weight.requires_grad = False
    assert not layer.weight.requires_grad_(False).requires_grad
    with pytest.raises(tritonq.TritonqError, match="cannot be written"):
        layer.weight.requires_grad_()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: F.linear(x, w, b),
        lambda x, w, b: F.linear(x, w.data, bias=b),
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: torch.matmul(x.to(w), w.t()) + b,
    ],
)
def test_a_plain_product_with_it_runs_in_int8(use):
    layer, x = Int8Linear.from_float(nn.Linear(100, 24)), torch.randn(2, 3, 100)
    torch.testing.assert_close(use(x, layer.weight, layer.bias), layer(x))


def test_tying_an_int8_head_again_is_harmless_and_to_anything_else_raises():
    model, ids = models.llama(tie_word_embeddings=True), models.tokens()
    expected = tritonq.convert(model, include="*")(ids).logits
    model.tie_weights()
    assert torch.equal(model(ids).logits, expected)
    model.model.embed_tokens.weight.data[-1] *= 2
    with pytest.raises(tritonq.TritonqError, match="'lm_head' is int8"):
        model.tie_weights()
