"""Parents that use a child's weight themselves."""

import pytest
import torch
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        x = self.called(x.to(self.called.weight.dtype).to(self.called.weight))
        return torch.einsum("mk,nk->mn", x, self.read.weight)


@pytest.mark.parametrize("option", ["calibration", "example_inputs"])
def test_a_layer_that_is_seen_to_be_read_stays_float(option):
    model, x = Reader(), torch.randn(8, 32)
    expected = model(x)
    with pytest.warns(tritonq.TritonqWarning, match=r"read \(the model computes with its weight directly"):
        tritonq.convert(model, **{option: x})
    assert tritonq.report(model).to_frame().status.tolist() == ["int8", "float"]
    assert sqnr(model(x), expected) > 35


def test_a_read_that_was_not_foreseen_warns_and_changes_the_report():
    model, x = Reader(), torch.randn(8, 32)
    expected = model(x)
    assert tritonq.report(tritonq.convert(model)).coverage == 1
    with pytest.warns(tritonq.TritonqWarning, match="'read' was read directly"):
        assert sqnr(model(x), expected) > 35
    assert tritonq.report(model).coverage == 0.5


@pytest.mark.filterwarnings("ignore:.*cannot be converted")
def test_a_transformers_model_needs_no_inputs_and_never_sees_the_made_up_one():
    model, seen = models.llama(), []
    mlp = model.model.layers[1].mlp
    mlp.__class__ = type("Reading", (type(mlp),), {"forward": lambda self, x: x * self.up_proj.weight[0]})
    model.model.register_forward_pre_hook(lambda *_: seen.append(1))
    kept = tritonq.report(tritonq.convert(model)).to_frame().query("status == 'float'")
    assert kept.name.tolist() == ["model.layers.1.mlp.up_proj", "lm_head"]
    assert not seen


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_what_a_transformer_encoder_reports_as_int8_runs_in_int8(masked):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    x, real = torch.randn(2, 5, 64), torch.arange(5) < torch.tensor([[5], [3 if masked else 5]])
    inputs = {"src": x, "src_key_padding_mask": ~real if masked else None}
    expected = model(**inputs)
    assert tritonq.report(tritonq.convert(model, calibration=[inputs])).coverage == 1
    before = model(**inputs)
    assert sqnr(before[real], expected[real]) > 35
    for name in tritonq.report(model).to_frame().query("status == 'int8'").name:
        model.get_submodule(name).codes.neg_()
        assert not torch.allclose(before, before := model(**inputs))
