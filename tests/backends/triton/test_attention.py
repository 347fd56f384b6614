"""The attention kernel and the stack, beside the reference."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support import codes, sqnr
from tritonq import backends
from tritonq.backends.protocol import Form
from tritonq.backends.triton import contexts, probes, records, steps
from tritonq.backends.triton.kernels.norm import add_norm
from tritonq.core import decoder
from tritonq.core.attention import Attention, CacheView, Pages, Positions, Storage, attend, decode, encode
from tritonq.core.config import FLOAT_DTYPES, round_up
from tritonq.core.decoder import Half, Projection
from tritonq.core.spec import NO_NORMS, LayerSpec, Norm
from tritonq.core.weight import QuantizedWeight

pytestmark = pytest.mark.usefixtures("poisoned")


@st.composite
def specs(draw):
    kv_heads, group, size = (
        draw(st.integers(1, 2)),
        draw(st.sampled_from([1, 4, 7])),
        draw(st.sampled_from([8, 72, 64])),
    )
    heads, norms = kv_heads * group, draw(st.sampled_from(["", "head", "layer", "whole"]))
    spec = Attention(heads, kv_heads, size, 0.1, draw(st.booleans()))
    spec = spec._replace(window=draw(st.sampled_from([0, 0, 3, 540])), soft_cap=draw(st.sampled_from([0, 0.8])))
    for name, count in (("query_norm", heads), ("key_norm", kv_heads)) * bool(norms):
        width, kind = size * (count if norms == "whole" else 1), "layer" if norms == "layer" else "rms"
        bias = torch.randn(width) if norms == "layer" else None
        spec = spec._replace(**{name: Norm(kind, width, 0.1, torch.randn(width), bias, 0.5)})
    return spec._replace(sinks=torch.randn(heads)) if draw(st.booleans()) else spec


def on(device, record):
    return records.mapped(lambda tensor: tensor.to(device, copy=True), record)


def assert_attends_as_the_reference(device, spec, qkv, old, is_int8, view, positions, splits=3):
    """`old` has keys and values as [sequences, heads, slots, size], or with pages [1, slots, heads, size]."""
    memory = [encode(part) if is_int8 else part for part in old]
    memory = [part if view.pages is None else part.transpose(1, 2) for part in memory]
    memory = (*memory, torch.randn(spec.kv_heads, spec.size) if is_int8 else None)
    ours, theirs = (on(at, view)._replace(storage=Storage(*on(at, memory))) for at in (device, "cpu"))
    actual, *_ = steps.attention_of(qkv.to(device), on(device, spec), (ours, on(device, positions)), splits=splits)
    expected = attend(spec, qkv, theirs, positions)
    assert int(ours.length) == int(theirs.length)
    eps = torch.finfo(torch.bfloat16 if is_int8 else qkv.dtype).eps
    for name in ("keys", "values"):
        cached = [getattr(own.storage, name).cpu() for own in (ours, theirs)]
        cached = [decode(part) if is_int8 else part for part in cached]
        torch.testing.assert_close(*cached, atol=0.02 if is_int8 else 1e-5, rtol=eps)
    tolerance = 1e-4 + 6 * eps
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=tolerance)
    assert not expected.any() or sqnr(actual, expected) > (33 if eps > 1e-3 else 50)


@settings(max_examples=14, phases=[Phase.generate])  # shrinking would take minutes
@given(
    spec=specs(),
    rows=st.sampled_from([(1, 1), (2, 1), (1, 3), (2, 2), (1, 18)]),
    place=st.tuples(st.sampled_from([0, 3]), st.sampled_from([0, 5, 511, 1030]), st.sampled_from([0, 20, 600])),
    dtype=st.sampled_from(FLOAT_DTYPES),
    masking=st.sampled_from(["none", "causal", "bool", "float", "padding", "lowest"]),
    options=st.tuples(st.sampled_from([0, 0.5, 1]), st.booleans(), st.booleans(), st.booleans()),
)
def test_attention_is_the_references(kernel_device, spec, rows, place, dtype, masking, options):
    (batch, tokens), (start, length, spare), (share, is_int8, scales_queries, is_static) = rows, place, options
    if batch * tokens * spec.heads > 42:  # many rows take long to merge in the interpreter
        length, spare = length % 100, spare % 100
    channels, keys = int(spec.size * share) // 2 * 2, length + tokens + spare
    angles = torch.randn(batch if scales_queries else 1, tokens, channels)
    at = torch.arange(keys)
    shown = (at >= torch.randint(length + 1, (batch, 1, 1, 1))) & (at < length + tokens)
    mask = {
        "bool": torch.rand(batch, 1, tokens, keys) < 0.4,  # some tokens see nothing, and some see past the new ones
        "float": torch.randn(1, 1, tokens, keys).to(dtype),
        "padding": shown,
        "lowest": (~shown).to(dtype) * torch.finfo(dtype).min,
    }.get(masking)
    rotary = (angles.cos().to(dtype), angles.sin().to(dtype)) if channels else (None, None)
    scale = torch.rand(batch, tokens) + 0.5 if scales_queries else None
    positions = Positions(*rotary, scale, mask, masking == "causal")
    qkv = torch.randn(batch, tokens, spec.inputs).to(dtype)
    old = torch.randn(2, batch, spec.kv_heads, start + keys, spec.size).to(dtype)
    view = CacheView(None, start, torch.tensor(length) if is_static else length)
    assert_attends_as_the_reference(kernel_device, spec, qkv, old, is_int8, view, positions)


@settings(max_examples=5, phases=[Phase.generate])
@given(
    spec=specs(),
    sequences=st.lists(st.tuples(st.sampled_from([1, 0, 5]), st.sampled_from([0, 7, 600])), min_size=1, max_size=2),
    padding=st.sampled_from([2, 0]),
    is_int8=st.booleans(),
)
def test_sequences_of_any_lengths_share_pages(kernel_device, spec, sequences, padding, is_int8):
    new, old = torch.tensor([(0, 0), (1, 2), *sequences]).T
    slots = torch.randperm(int((new + old).sum()) + 5)
    pages, tokens = Pages(new.cumsum(0), (new + old).cumsum(0), slots[:-5], int(new.max())), int(new.sum()) + padding
    qkv, memory = torch.randn(1, tokens, spec.inputs), torch.randn(2, 1, len(slots), spec.kv_heads, spec.size)
    angles, view = torch.randn(1, tokens, spec.size), CacheView(None, pages=pages)
    positions = Positions(angles.cos(), angles.sin(), is_causal=True)
    assert_attends_as_the_reference(kernel_device, spec, qkv, memory, is_int8, view, positions)


def test_the_slots_of_a_static_cache_that_its_mask_hides_are_not_read(kernel_device):
    spec, qkv, old = Attention(4, 1, 16, 0.25), torch.randn(1, 1, 96), torch.randn(2, 1, 1, 3000, 16)
    old[:, :, :, 11:] = torch.nan
    expected = attend(spec, qkv, CacheView(Storage(*old.clone()), 0, 10), Positions())
    old, length, mask = on(kernel_device, (old, torch.tensor(10), torch.arange(3000).view(1, 1, 1, -1) <= 10))
    context = CacheView(Storage(*old), 0, length), Positions(mask=mask)
    actual = backends.select(kernel_device).attention(spec)(qkv.to(kernel_device), [context])
    torch.testing.assert_close(actual.cpu(), expected)


def test_a_full_static_cache_is_not_written_to():
    """In the interpreter, which has no assertions. On a GPU the kernel stops with one."""
    spec, old = Attention(1, 1, 16, 0.25), torch.zeros(2, 1, 1, 9, 16)
    view = CacheView(Storage(old[0, :, :, :8], old[1, :, :, :8]), 0, torch.tensor(7))
    steps.attention_of(torch.ones(1, 2, 48), spec, (view, Positions()))
    assert not old.any()


def paged(*tables):
    return {"qkv": torch.ones(1, 1, 32), "keys": torch.ones(1, 1, 5, 8), "pages": Pages(*map(torch.tensor, tables))}


@pytest.mark.parametrize(
    "change",
    [
        {"qkv": torch.ones(2, 1, 31)},
        {"keys": torch.ones(1, 1, 5, 8)},
        {"keys": torch.ones(2, 1, 5, 8).char()},
        {"keys": torch.ones(2, 1, 8, 5).mT},
        {"keys": torch.ones(2, 1, 5, 8, device="meta")},
        {"values": torch.ones(2, 1, 5, 8).half()},
        {"length": 5},
        {"length": -1},
        {"length": torch.tensor(4, dtype=torch.int32)},
        {"start": 1},
        {"cos": torch.ones(2, 1, 10), "sin": torch.ones(2, 1, 10)},
        {"cos": torch.ones(2, 1, 8), "sin": torch.ones(1, 1, 8)},
        {"mask": torch.ones(2, 1, 1, 4)},
        {"mask": torch.ones(2, 1, 1, 6)},
        {"mask": torch._efficientzerotensor(2, 1, 1, 5)},
        {"query_scale": torch.ones(1, 1)},
        paged([0, 1], [0, 1, 2], [0, 1]),
    ],
    ids=lambda change: list(change)[-1],
)
def test_what_does_not_fit_is_declined(change):
    def check(qkv, keys, values=None, start=0, length=4, pages=None, **positions):
        view = CacheView(Storage(keys, keys.clone() if values is None else values), start, length, pages)
        context, spec = (view, Positions(**positions)), Attention(2, 1, 8, 1.0)
        if "qkv" in change and pages is None and qkv is change["qkv"]:
            with backends.use_backend("triton"):
                return backends.select(qkv.device).attention(spec)(qkv, [context])
        return contexts.checked([spec], [context], qkv)

    sound = {"qkv": torch.ones(2, 1, 32), "keys": torch.ones(2, 1, 5, 8)}
    assert check(**sound)
    assert check(**paged([0, 1], [0, 2], [0, 4]))
    assert check(**sound | change) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [None, "rms", "layer"])
def test_a_norm_with_a_scale_and_a_residual(kernel_device, kind, dtype):
    x, residual, weight, bias = (torch.randn(*rows, 100).to(dtype) for rows in ((2, 1), (2, 1), (), ()))
    norm = kind and Norm(kind, 100, 0.1, weight, bias if kind == "layer" else None, 1.0)
    args = x, norm, 0.3, residual if kind != "layer" else None
    torch.testing.assert_close(add_norm(*on(kernel_device, args)).cpu(), decoder.add_norm(*args))


def test_a_stack_is_its_layers_in_turn_as_its_cache_grows_and_moves(kernel_device):
    def layer(k, n, **options):
        weight = QuantizedWeight(codes(n, round_up(k, 64)), torch.rand(n) / 999)
        return Projection(LayerSpec(k, torch.float16, True, **options), weight, NO_NORMS)

    backend, spec = backends.select(kernel_device), Attention(2, 1, 16, 0.3)
    mixer = Half(layer(48, 64, norm="rms", eps=0.1), layer(32, 48), spec)
    mlp = Half(layer(48, 80), layer(40, 48, gate="silu"), after=Norm("rms", 48, 0.1, torch.randn(48).half()), scale=0.5)
    mixer, mlp = on(kernel_device, (mixer, mlp))
    project, output, up, down = (backend.linear(*own) for half in (mixer, mlp) for own in half.projections)
    stack = backend.stack([mixer, mlp, mlp], 48, torch.float16)
    for start, length, capacity in ((0, 3, 5), (1, 16, 40), (7, 1, 9)):
        x, old = on(kernel_device, (torch.randn(2, 1, 48).half(), torch.randn(2, 2, 1, capacity, 16).half()))
        ours, theirs = ([(CacheView(Storage(*old.clone()), start, length), Positions())] for _ in range(2))
        h = output(steps.attention_of(project(x), spec, theirs[0])[0], x)
        for _ in range(2):
            h = add_norm(down(up(h)), mlp.after, mlp.scale, h)
        assert torch.equal(stack(x, ours), h)
        assert torch.equal(ours[0][0].storage.keys, theirs[0][0].storage.keys)


@pytest.mark.parametrize("kind", ["attention", "add_norm", "turn"])
def test_the_probes_pass(kernel_device, kind):
    assert probes.fault(kind, kernel_device) is None


@pytest.mark.parametrize("cache", ["dynamic", "static", "paged"])
def test_an_example_has_the_form_that_was_asked_for(cache):
    spec, mask = Attention(2, 1, 16, 0.3), None if cache == "paged" else torch.float16
    for form in (Form(cache), Form(cache, True, True, (8, torch.float32), True, mask)):
        qkv, _, context = steps.attention_step(spec, form, torch.float16, False)._arguments(torch.device("meta"), 0)
        assert contexts.form_of(steps.operands_of(qkv, spec, context)) == form
