"""What encoder-decoder and diffusion models need of the attention op, on every back end, beside PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import sqnr
from tritonq import TritonqError, backends
from tritonq.core.attention import Attention, CacheView, Positions, Storage
from tritonq.core.spec import Norm


@settings(max_examples=10, phases=[Phase.generate])
@given(
    heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]),
    tokens=st.sampled_from([1, 3, 11]),
    length=st.sampled_from([1, 7, 150]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_a_bias_and_a_cross_attention_are_pytorchs(device, heads, tokens, length, options):
    is_cross, has_bias, has_mask = options
    spec, keys = Attention(*heads, 24, 0.3, is_cross=is_cross), length + (0 if is_cross else tokens)
    qkv, cached = torch.randn(2, tokens, spec.inputs), torch.randn(2, 2, spec.kv_heads, keys, 24)
    bias = torch.randn(spec.heads, tokens, keys) * has_bias
    mask = (torch.rand(2, 1, 1, keys) < 0.6) | (torch.arange(keys) == 0) | (not has_mask)
    storage = Storage(*(part.to(device, copy=True) for part in cached))
    positions = Positions(mask=mask.to(device) if has_mask else None, bias=bias.to(device) if has_bias else None)
    actual = backends.select(device).attention(spec)(qkv.to(device), [(CacheView(storage, 0, length), positions)])
    query, new = qkv.unflatten(2, (-1, 24)).transpose(1, 2).tensor_split([spec.heads], dim=1)
    if not is_cross:
        cached[:, :, :, length:] = torch.stack(new.chunk(2, dim=1))
    expected = F.scaled_dot_product_attention(query, *cached, bias + mask.log(), scale=0.3, enable_gqa=True)
    assert sqnr(actual, expected.transpose(1, 2).flatten(2)) > 55
    assert torch.equal(torch.stack([storage.keys, storage.values]).cpu(), cached)


@settings(max_examples=8, phases=[Phase.generate])
@given(
    heads=st.sampled_from([1, 6, 16]), size=st.sampled_from([10, 128]), each_head=st.booleans(), is_cross=st.booleans()
)
def test_turning_heads_is_a_norm_and_a_complex_product(device, heads, size, each_head, is_cross):
    width, count = size if each_head else heads * size, 1 if is_cross else 2
    weights, angles = torch.randn(2, width), torch.randn(1, 3, size // 2)
    norms = [Norm("rms", width, 0.1, weight.to(device)) for weight in weights]
    spec = Attention(heads, heads, size, 1.0, True, query_norm=norms[0], key_norm=norms[1], is_cross=is_cross)
    qkv, tables = torch.randn(2, 3, spec.inputs), angles.repeat_interleave(2, dim=2).to(device)
    actual = backends.select(device).turn(qkv.to(device), spec, tables.cos(), tables.sin())
    parts = list(qkv.split(heads * size, dim=2))
    for i in range(count):
        normed = F.rms_norm(parts[i].unflatten(2, (-1, width)), (width,), weights[i], 0.1)
        pairs = torch.view_as_complex(normed.reshape(2, 3, heads, -1, 2))
        parts[i] = torch.view_as_real(pairs * (1j * angles[:, :, None]).exp()).flatten(2)
    torch.testing.assert_close(actual.cpu(), torch.cat(parts, dim=2), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("length", "bias"), [(0, None), (6, None), (torch.tensor(5), None), (5, (2, 1, 4)), (5, (1, 1, 5))]
)
def test_keys_or_a_bias_that_do_not_fit_reach_no_kernel(length, bias):
    spec, storage = Attention(2, 2, 8, 1.0, is_cross=True), Storage(torch.ones(1, 2, 5, 8), torch.ones(1, 2, 5, 8))
    arguments = torch.ones(1, 1, 16), [(CacheView(storage, 0, length), Positions(bias=bias and torch.ones(bias)))]
    with backends.use_backend("cpu"), pytest.raises(TritonqError, match="cache"):
        backends.select(torch.device("cpu")).attention(spec)(*arguments)
    with backends.use_backend("triton"):
        assert backends.select(torch.device("cpu")).attention(spec)(*arguments) is None
