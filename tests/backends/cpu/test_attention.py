import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.fence import fence_outputs, fenced
from tests.support import codes, sqnr
from tritonq import TritonqError, backends
from tritonq.backends.cpu.selfcheck import first_wrong_step
from tritonq.core.attention import Attention, CacheView, Pages, Positions, Storage, attend, decode, encode
from tritonq.core.config import FLOAT_DTYPES, round_up
from tritonq.core.decoder import Half, Projection
from tritonq.core.spec import NO_NORMS, LayerSpec, Norm
from tritonq.core.weight import QuantizedWeight


@st.composite
def specs(draw):
    kv_heads, group, size = draw(st.integers(1, 3)), draw(st.integers(1, 5)), draw(st.sampled_from([2, 10, 16, 64, 72]))
    heads, norms = kv_heads * group, draw(st.sampled_from(["", "head", "layer", "whole"]))
    spec = Attention(heads, kv_heads, size, 0.1, draw(st.booleans()))
    spec = spec._replace(window=draw(st.sampled_from([0, 0, 3, 140])), soft_cap=draw(st.sampled_from([0, 0.8])))
    for name, count in (("query_norm", heads), ("key_norm", kv_heads)) * bool(norms):
        width = size * (count if norms == "whole" else 1)
        norm = Norm("layer" if norms == "layer" else "rms", width, 0.1, fenced(torch.randn(width), True), offset=0.5)
        spec = spec._replace(**{name: norm})
    return spec._replace(sinks=fenced(torch.randn(heads), True)) if draw(st.booleans()) else spec


def assert_attends_as_the_reference(cpu, spec, qkv, old, is_int8, view, positions, at_end):
    offset = torch.randn(spec.kv_heads, spec.size) if is_int8 else None
    ours, theirs = (
        Storage(*(fenced(encode(own) if is_int8 else own.clone(), at_end) for own in old), offset) for _ in range(2)
    )
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        actual = cpu.attention(spec)(qkv, [(view._replace(storage=ours), positions)])
    expected = attend(spec, qkv, view._replace(storage=theirs), positions)
    if is_int8:  # a value halfway between two codes may take either
        assert min(sqnr(decode(ours.keys), decode(theirs.keys)), sqnr(decode(ours.values), decode(theirs.values))) > 50
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)
    else:
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))
        error = 2e-5 if qkv.shape[1] <= 8 else 2e-3  # more tokens are multiplied in int16
        assert qkv.dtype != torch.float32 or not expected.any() or sqnr(actual, expected) > 58
        torch.testing.assert_close(
            actual, expected, atol=error + torch.finfo(qkv.dtype).eps, rtol=torch.finfo(qkv.dtype).eps
        )


@settings(max_examples=120)
@given(
    spec=specs(),
    batch=st.integers(1, 3),
    tokens=st.sampled_from([1, 1, 2, 8, 9, 17, 70, 130]),
    place=st.tuples(st.sampled_from([0, 3]), st.sampled_from([0, 1, 5, 100, 300]), st.sampled_from([0, 20])),
    dtype=st.sampled_from(FLOAT_DTYPES),
    masking=st.sampled_from(["none", "causal", "bool", "float", "padding", "lowest"]),
    options=st.tuples(st.sampled_from([0, 0.5, 1]), st.booleans(), st.booleans(), st.booleans()),
)
def test_attention_is_the_references_between_fences(cpu, spec, batch, tokens, place, dtype, masking, options):
    (start, length, spare), (share, is_int8, scales_queries, at_end) = place, options
    channels, keys = int(spec.size * share) // 2 * 2, length + tokens + spare

    def random(*shape):
        return fenced(torch.randn(shape).to(dtype), at_end)

    rotary = [random(batch if at_end else 1, tokens, channels).mul_(0.7) if channels else None for _ in range(2)]
    shown = torch.arange(keys) >= torch.randint(length + 1, (batch, 1, 1, 1))
    mask = {
        "bool": torch.rand(batch, 1, tokens, keys) < 0.4,  # some tokens see nothing
        "float": torch.randn(1, 1, tokens, keys).to(dtype),
        "padding": shown,
        "lowest": (~shown).to(dtype) * torch.finfo(dtype).min,
    }.get(masking)
    scale = torch.rand(batch, tokens) + 0.5 if scales_queries else None
    positions = Positions(*rotary, scale, fenced(mask, at_end), masking == "causal")
    qkv, old = random(batch, tokens, spec.inputs), random(2, batch, spec.kv_heads, start + keys, spec.size)
    assert_attends_as_the_reference(cpu, spec, qkv, old, is_int8, CacheView(None, start, length), positions, at_end)


@given(
    spec=specs(),
    sequences=st.lists(st.tuples(st.sampled_from([1, 0, 3, 40]), st.sampled_from([0, 7, 150])), max_size=4),
    is_int8=st.booleans(),
)
def test_sequences_of_any_lengths_share_pages(cpu, spec, sequences, is_int8):
    new, old = torch.tensor([(0, 0), (1, 2), *sequences]).T
    slots = torch.randperm(int((new + old).sum()) + 5)
    pages, tokens = Pages(new.cumsum(0), (new + old).cumsum(0), slots[:-5]), int(new.sum())
    qkv, memory = torch.randn(1, tokens, spec.inputs), torch.randn(2, 1, spec.kv_heads, len(slots), spec.size)
    positions = Positions(*torch.randn(2, 1, tokens, spec.size), is_causal=True)
    assert_attends_as_the_reference(cpu, spec, qkv, memory, is_int8, CacheView(None, pages=pages), positions, True)


@given(spec=specs(), cuts=st.sets(st.integers(1, 149), min_size=1, max_size=5))
def test_on_a_paged_cache_no_result_depends_on_where_a_prompt_is_cut(cpu, spec, cuts):
    spec, qkv, slots = spec._replace(window=0), torch.randn(1, 150, spec.inputs), torch.randperm(150)

    def attend_in_parts(ends):
        storage, outs = Storage(*torch.zeros(2, 1, spec.kv_heads, 150, spec.size)), []
        for start, end in zip([0, *ends], ends, strict=False):
            view = CacheView(storage, pages=Pages(torch.tensor([0, end - start]), torch.tensor([0, end]), slots[:end]))
            outs.append(cpu.attention(spec)(qkv[:, start:end], [(view, Positions(is_causal=True))]))
        return torch.cat(outs, dim=1)

    assert torch.equal(attend_in_parts([*sorted(cuts | {147}), 150]), attend_in_parts([150]))


def test_the_reference_is_pytorchs_attention():
    qkv, old, angles = torch.randn(2, 5, 64), torch.randn(2, 2, 2, 8, 8), torch.randn(1, 5, 4)
    query, key, value = qkv.unflatten(2, (-1, 8)).transpose(1, 2).split([4, 2, 2], dim=1)
    query, key = (
        torch.view_as_real(torch.view_as_complex(x.unflatten(3, (4, 2))) * (1j * angles).exp()).flatten(3)
        for x in (query, key)
    )
    keys, values = torch.cat([old[:, :, :, :3], torch.stack([key, value])], dim=3)
    mask = torch.ones(5, 8).tril(3).triu(0).bool()
    expected = F.scaled_dot_product_attention(query, keys, values, mask, scale=0.3, enable_gqa=True)
    positions = Positions(*(own.repeat_interleave(2, -1) for own in (angles.cos(), angles.sin())), is_causal=True)
    actual = attend(Attention(4, 2, 8, 0.3, True, window=4), qkv, CacheView(Storage(*old), 0, 3), positions)
    torch.testing.assert_close(actual, expected.transpose(1, 2).flatten(2))


def paged(*tensors):
    return {"qkv": torch.ones(1, 1, 32), "keys": torch.ones(1, 1, 5, 8), "pages": Pages(*map(torch.tensor, tensors))}


@pytest.mark.parametrize(
    "change",
    [
        {"qkv": torch.ones(2, 1, 31)},
        {"keys": torch.ones(1, 1, 5, 8)},
        {"keys": torch.ones(2, 1, 5, 8).char()},
        {"values": torch.ones(2, 1, 5, 8).half()},
        {"length": 5},
        {"length": -1},
        {"start": 1},
        {"start": -1},
        {"cos": torch.ones(2, 1, 10), "sin": torch.ones(2, 1, 10)},
        {"cos": torch.ones(2, 1, 8), "sin": torch.ones(1, 1, 8)},
        {"mask": torch.ones(2, 1, 1, 4)},
        {"mask": torch.ones(2, 1, 1, 6)},
        {"query_scale": torch.ones(1, 1)},
        paged([0, 1], [0, 2], [0, 5]),
        paged([0, 1], [0, 3], [0, 1]),
        paged([0, 2], [0, 2], [0, 1]),
        paged([0, 1], [0, 0], [0, 1]),
    ],
    ids=lambda change: list(change)[-1],
)
def test_what_does_not_fit_is_refused(change):
    def call(qkv, keys, values=None, start=0, length=4, pages=None, **positions):
        view = CacheView(Storage(keys, keys.clone() if values is None else values), start, length, pages)
        return backends.select(qkv.device).attention(Attention(2, 1, 8, 1.0))(qkv, [(view, Positions(**positions))])

    sound = {"qkv": torch.ones(2, 1, 32), "keys": torch.ones(2, 1, 5, 8)}
    assert call(**sound).shape == (2, 1, 16)
    assert call(**paged([0, 1], [0, 2], [0, 4])).shape == (1, 1, 16)
    with pytest.raises(TritonqError, match="must hold"):
        call(**sound | change)


@given(batch=st.integers(1, 12), hidden=st.integers(1, 200), middle=st.integers(1, 200), at_end=st.booleans())
def test_a_stack_is_its_layers_in_turn_between_fences(cpu, batch, hidden, middle, at_end):
    def layer(k, n, **options):
        weight = QuantizedWeight(fenced(codes(n, round_up(k, 64)), at_end), fenced(torch.rand(n) / 999, at_end))
        return Projection(LayerSpec(k, torch.float16, True, **options), weight, NO_NORMS)

    spec = Attention(2, 1, 10, 0.3)
    halves = [
        Half(layer(hidden, 40, norm="rms", eps=0.1), layer(20, hidden), spec),
        Half(layer(hidden, 2 * middle), layer(middle, hidden, gate="silu")),
    ]
    x, old = (fenced(torch.randn(shape).half(), at_end) for shape in ((batch, 2, hidden), (2, batch, 1, 5, 10)))
    project, output, up, down = (cpu.linear(*own) for half in halves for own in half.projections)
    contexts = [(CacheView(Storage(*old), 0, 3), Positions(is_causal=True))]
    h = output(cpu.attention(spec)(project(x), contexts), x)
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        assert torch.equal(cpu.stack(halves, hidden, x.dtype)(x, contexts), down(up(h), h))
    with pytest.raises(TritonqError, match="do not fit each other"):
        cpu.stack([halves[0]._replace(attention=spec._replace(heads=3))], hidden, x.dtype)


def test_the_check_before_first_use_finds_a_wrong_step(cpu):
    def floor(x, quantizer):
        codes, scales = cpu.quantize(x, quantizer)
        return codes & ~1, scales

    assert first_wrong_step(cpu) is None
    assert first_wrong_step(cpu._replace(quantize=floor)) == "quantizing"
    assert first_wrong_step(cpu._replace(attention=lambda spec: cpu.attention(spec._replace(window=9)))) == "attention"
