import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests.support import sqnr
from tritonq import backends
from tritonq.core import reference
from tritonq.core.config import WIDE_BLOCK, Quantizer
from tritonq.nn import Int8Linear
from tritonq.nn.scaling import Scaling


def wide(layer):
    return Int8Linear.with_scaling(layer, Scaling(block=WIDE_BLOCK))


def test_it_is_sylvesters_matrix():
    at = torch.arange(WIDE_BLOCK)
    bits = sum((at[:, None] & at) >> bit & 1 for bit in range(8))
    assert torch.equal(reference.rotate(torch.eye(WIDE_BLOCK), WIDE_BLOCK), (1 - 2 * (bits % 2)) / 16)


@pytest.mark.parametrize("k", [200, 256, 768])
def test_codes_equal_the_references(device, k):
    x, multiplier = torch.randn(3, k, device=device) ** 3, torch.rand(k, device=device) + 0.5
    quantizer = Quantizer(k + -k % 64, True, multiplier, block=WIDE_BLOCK)
    actual = backends.select(x.device).quantize(x, quantizer)
    torch.testing.assert_close(actual, reference.quantize(x, quantizer), rtol=0, atol=0)


@torch.no_grad()
def test_a_layer_runs_on_every_back_end(device):
    layer, x = nn.Linear(512, 24).to(device), torch.randn(3, 512, device=device)
    assert sqnr(wide(layer)(x), layer(x)) > 35


@given(seed=st.integers(0, 999))
@torch.no_grad()
def test_it_spreads_a_spike_further(seed):
    torch.manual_seed(seed)
    layer, x = nn.Linear(2048, 32, bias=False), torch.randn(16, 2048).scatter(1, torch.randint(2048, (16, 1)), 300.0)
    assert sqnr(wide(layer)(x), layer(x)) > sqnr(Int8Linear(layer)(x), layer(x)) + 2


def test_gradients_compiling_and_state_dicts_keep_the_block():
    layer, x = nn.Linear(256, 24), torch.randn(3, 256, requires_grad=True)
    ours, other = wide(layer), Int8Linear(nn.Linear(256, 24))
    assert sqnr(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (ours, layer))) > 35
    other.load_state_dict(ours.state_dict())
    with torch.no_grad():
        assert torch.equal(other(x), ours(x))
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), ours(x))
    with pytest.raises(tritonq.TritonqError, match="cannot take a rotation of 256"):
        wide(nn.Linear(320, 8))
