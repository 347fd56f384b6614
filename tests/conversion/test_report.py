import copy
import pickle

import pytest
import torch
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr


def test_rows_and_coverage():
    model = models.llama(tie_word_embeddings=True)
    assert tritonq.report(model).coverage == 0
    report = tritonq.report(copy.deepcopy(tritonq.convert(model)))
    blocks, head = 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 160 * 64), 96 * 64
    assert report.coverage == blocks / (blocks + head)
    rows = report.to_frame().set_index("name")
    assert len(rows) == 15
    hint = "a second `convert` with its name as `include` converts it"
    assert rows.loc["lm_head", ["status", "reason"]].tolist() == ["float", f"output head; {hint}"]
    down = rows.loc["model.layers.1.mlp.down_proj", ["status", "backend", "shape", "rotation", "bytes"]]
    assert down.tolist() == ["int8", "cpu", "64x160", 64, 64 * 192 + (64 + 160) * 4]


def test_the_table_folds_blocks_and_names_the_current_back_end():
    model = tritonq.convert(models.llama())
    with tritonq.use_backend("reference"):
        lines = [" ".join(line.split()) for line in str(tritonq.report(model)).splitlines()]
    assert lines[1] == "model.layers.*.self_attn.q_proj 2 64x64 int8 rotated, smoothed (alpha 0.5)"
    assert lines[-2].startswith("14 of 15 layers and 93.3% of the weights")
    assert lines[-1].startswith("back end: reference")


@pytest.fixture
def calibrated():
    """Its last layer is the worst: one input channel is huge, which unsmoothed leaves few codes to the rest."""
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8)), torch.randn(200, 64)
    model[1].weight.data[5] *= 300
    model[2].weight.data[:, 5] = 0
    return model, x


def test_the_error_is_each_layers_own_on_the_float_models_inputs(calibrated):
    model, x = calibrated
    converted = tritonq.convert(copy.deepcopy(model), calibration=[x], alpha=0, rotate=False)
    report = tritonq.report(pickle.loads(pickle.dumps(converted)))
    expected = {str(i): sqnr(converted[i](model[:i](x)), model[: i + 1](x)) for i in range(3)}
    assert report.sqnr.to_dict() == pytest.approx(expected, abs=0.01)
    assert report.sqnr.index[0] == "2"
    assert report.sqnr.is_monotonic_increasing
    assert report.to_frame().name.tolist() == ["0", "1", "2"]
    assert str(report).splitlines()[1].split()[::4][:2] == ["2", f"{expected['2']:.1f}"]
    assert f"worst: 2 {expected['2']:.1f} dB" in str(report)


def test_min_sqnr_keeps_worse_layers_in_float(calibrated):
    model, x = calibrated
    rows = tritonq.report(tritonq.convert(model, calibration=[x], alpha=0, rotate=False, min_sqnr=30)).to_frame()
    assert rows.status.tolist() == ["int8", "int8", "float"]
    assert rows.sqnr[2] < 30 < rows.sqnr[:2].min()
    assert "min_sqnr" in rows.reason[2]
    assert type(model[2]) is nn.Linear


def test_the_plot_shows_outliers_before_and_after(calibrated):
    model, x = calibrated
    peaks = model[:2](x).detach().abs().amax(0)
    report = tritonq.report(tritonq.convert(model, calibration=[x]))
    axes = report.plot().axes[0]
    before, after = (torch.as_tensor(line.get_ydata()) for line in axes.lines)
    assert axes.get_title() == "2"
    torch.testing.assert_close(before, peaks / peaks.median())
    assert before.max() > 100 > 3 > after.max()
    assert [axes.get_title() for axes in report.plot("1").axes] == ["1"]
    with pytest.raises(tritonq.TritonqError, match="'3' is not a calibrated int8 layer"):
        report.plot("3")


def test_without_calibration_there_is_no_error_to_show():
    report = tritonq.report(tritonq.convert(models.mlp()))
    assert report.sqnr.empty
    assert "SQNR" not in str(report)
    with pytest.raises(tritonq.TritonqError, match="no activations to plot"):
        report.plot()


def test_converted_weights_take_about_half_of_their_bf16_bytes():
    model = models.llama(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
    rows = tritonq.report(tritonq.convert(model, calibration=models.tokens())).to_frame().query("status == 'int8'")
    assert 0.5 < rows.bytes.sum() / (2 * rows.weights.sum()) <= 0.52
