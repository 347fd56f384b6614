"""The reference against arithmetic that shares no code with it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same_codes, codes, exact_product, hadamard
from tritonq.core import reference
from tritonq.core.config import Quantizer


def test_rotation_is_sylvesters_hadamard_matrix():
    assert torch.equal(reference.rotate(torch.eye(192)).double(), hadamard(192))


def test_quantize_follows_the_formula():
    x, multiplier = torch.randn(64, 200), torch.rand(200) + 0.5
    values = torch.nn.functional.pad(x.double() * multiplier, (0, 56)) @ hadamard(256)
    scale = values.abs().amax(dim=1) / 127
    actual, actual_scale = reference.quantize(x, Quantizer(256, True, multiplier))
    torch.testing.assert_close(actual_scale, scale.float(), rtol=1e-6, atol=0)
    assert_same_codes(actual, (values / scale[:, None]).round().to(torch.int8))


@given(m=st.integers(0, 9), n=st.integers(0, 9), k=st.integers(0, 3000))
def test_accumulate_is_exact(m, n, k):
    x, weight = codes(m, k), codes(n, k)
    assert torch.equal(reference.accumulate(x, weight).long(), exact_product(x, weight))


@pytest.mark.parametrize("autocast", [False, True])
def test_accumulate_is_exact_beyond_fp32(autocast):
    x = torch.full((2, 5001), 127, dtype=torch.int8)
    with torch.autocast("cpu", enabled=autocast):
        assert reference.accumulate(x, x).tolist() == [[127 * 127 * 5001] * 2] * 2
