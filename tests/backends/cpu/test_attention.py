import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.fence import fence_outputs, fenced
from tests.support import codes
from tritonq import TritonqError, backends
from tritonq.core.config import FLOAT_DTYPES, round_up
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight


def turned(x, cos, sin):
    """Each channel of the first half is the real part of a complex number, and its partner the imaginary part."""
    half = cos.shape[-1] // 2
    real, imaginary, cos, sin = x[..., :half], x[..., half : 2 * half], cos[:, None], sin[:, None]
    first = real * cos[..., :half] - imaginary * sin[..., :half]
    return torch.cat([first, imaginary * cos[..., half:] + real * sin[..., half:], x[..., 2 * half :]], dim=-1)


@settings(max_examples=80)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 5), st.sampled_from([2, 10, 16, 64, 72])),
    tokens=st.sampled_from([1, 1, 1, 2, 17, 70, 130]),
    length=st.sampled_from([0, 1, 5, 100]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    masking=st.sampled_from(["none", "causal", "bool", "float", "padding"]),
    options=st.tuples(st.sampled_from([0, 0.5, 1]), st.booleans(), st.booleans()),
)
def test_attention_is_pytorchs_between_fences(cpu, sizes, tokens, length, dtype, masking, options):
    (batch, kv_heads, group, size), (share, has_norms, at_end), seen = sizes, options, length + tokens
    heads, channels = kv_heads * group, int(size * share) // 2 * 2

    def random(*shape):
        return fenced(torch.randn(shape).to(dtype), at_end)

    qkv, store = random(batch, tokens, (heads + 2 * kv_heads) * size), random(2, batch, kv_heads, seen, size)
    rotary = [random(batch if at_end else 1, tokens, channels).mul_(0.7) for _ in range(2)] if channels else None
    norms = [(random(size), 0.1, 0.0), (random(size), 0.2, 1.0)] * has_norms
    mask = {
        "bool": torch.rand(batch, 1, tokens, seen) < 0.4,  # some tokens see nothing
        "float": torch.randn(1, 1, tokens, seen).to(dtype),
        "padding": torch.arange(seen) >= torch.randint(seen, (batch, 1, 1, 1)),
    }.get(masking)

    query, key, value = qkv.double().unflatten(2, (-1, size)).transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)
    if has_norms:
        query, key = (
            F.rms_norm(x, (size,), own[0].double() + own[2], own[1]) for x, own in zip((query, key), norms, strict=True)
        )
    if rotary:
        query, key = (turned(x, *rotary) for x in (query, key))
    cache = torch.cat([store[:, :, :, :length], torch.stack([key, value]).to(dtype)], dim=3)

    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        attend = cpu.attend(heads, kv_heads, size, norms)
        out = attend(qkv, store, length, 0.1, rotary, fenced(mask, at_end), masking == "causal")
    torch.testing.assert_close(store, cache)
    mask = (
        torch.ones(tokens, seen).tril(length).bool()
        if masking == "causal"
        else mask.double()
        if masking == "float"
        else mask
    )
    expected = F.scaled_dot_product_attention(query, *store.double(), mask, scale=0.1, enable_gqa=True)
    torch.testing.assert_close(out, expected.transpose(1, 2).flatten(2).to(dtype))


@pytest.mark.parametrize(
    "change",
    [
        {"qkv": torch.ones(2, 1, 31)},
        {"store": torch.ones(2, 1, 1, 5, 8)},
        {"store": torch.ones(2, 2, 1, 5, 8).half()},
        {"length": 5},
        {"length": -1},
        {"rotary": [torch.ones(2, 1, 10)] * 2},
        {"rotary": [torch.ones(2, 1, 8), torch.ones(1, 1, 8)]},
        {"mask": torch.ones(2, 1, 1, 4)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_does_not_fit_is_refused(change):
    attend = backends.select(torch.device("cpu")).attend(2, 1, 8)
    sound = {"qkv": torch.ones(2, 1, 32), "store": torch.ones(2, 2, 1, 5, 8), "length": 4, "rotary": None, "mask": None}
    assert attend(**sound, scale=1.0, is_causal=False).shape == (2, 1, 16)
    with pytest.raises(TritonqError, match="must hold"):
        attend(**sound | change, scale=1.0, is_causal=False)


@given(batch=st.integers(1, 12), hidden=st.integers(1, 200), middle=st.integers(1, 200), at_end=st.booleans())
def test_a_whole_block_is_its_layers_in_turn_between_fences(cpu, batch, hidden, middle, at_end):
    def layer(k, n, **options):
        weight = QuantizedWeight(fenced(codes(n, round_up(k, 64)), at_end), fenced(torch.rand(n) / 999, at_end))
        return LayerSpec(k, torch.float16, True, **options), weight, NO_NORMS

    block = [
        layer(hidden, 40, norm="rms", eps=0.1),
        layer(20, hidden),
        layer(hidden, 2 * middle),
        layer(middle, hidden, gate="silu"),
    ]
    x, store = (fenced(torch.randn(shape).half(), at_end) for shape in ((batch, 1, hidden), (2, batch, 1, 4, 10)))
    project, output, up, down = (cpu.linear(*own) for own in block)
    h = output(cpu.attend(2, 1, 10)(project(x), store.clone(), 3, 0.3, None, None, False), x)
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        assert torch.equal(cpu.attend(2, 1, 10, (), block)(x, store, 3, 0.3, None, None, False), down(up(h), h))
    with pytest.raises(TritonqError, match="do not fit each other"):
        cpu.attend(3, 1, 10, (), block)
