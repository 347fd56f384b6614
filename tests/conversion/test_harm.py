"""With calibration data, no layer is rotated or smoothed to its own harm."""

import copy
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests.support import sqnr

INPUTS = {
    "gaussian": torch.randn,
    "even": lambda *shape: torch.randn(shape).sign() + 0.1 * torch.rand(shape),
    "sparse": lambda *shape: torch.randn(shape) * (torch.rand(shape) < 0.05),
    "outliers": lambda *shape: torch.randn(shape) * torch.where(torch.arange(shape[1]) == 3, 50, 1),
}


@given(st.sampled_from(list(INPUTS)), st.sampled_from([64, 72, 96, 144]), st.booleans())
@torch.no_grad()
def test_the_choice_is_about_as_good_as_the_best_of_its_rivals(kind, width, is_conv):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv1d(width, 48, 1, bias=False) if is_conv else nn.Linear(width, 48, bias=False))
    x = INPUTS[kind](512, width).view(512, width, *[1] * is_conv)

    def reached(**options):
        return sqnr(tritonq.convert(copy.deepcopy(original), **options)(x), original(x))

    assert reached(calibration=[x]) > max(reached(), reached(rotate=False)) - 0.6


@pytest.mark.parametrize(("kind", "width"), [("gaussian", 72), ("even", 64)])
def test_the_report_says_why_a_layer_is_not_rotated_and_a_load_keeps_that(kind, width, tmp_path):
    original, x = nn.Sequential(nn.Linear(width, 48)), INPUTS[kind](512, width)
    model = tritonq.convert(copy.deepcopy(original), calibration=[x])
    assert re.match("not rotated.*: that raised its error", tritonq.report(model).to_frame().reason[0])
    tritonq.save(model, tmp_path)
    assert torch.equal(tritonq.load(tmp_path, original)(x), model(x))
