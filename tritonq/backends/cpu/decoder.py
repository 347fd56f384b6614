"""Attention, and any number of halves of decoder blocks, each in one native call."""

import array
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.backends.cpu.jobs import FLOAT32, FLOATS_OR_CODES, Job, Kernel, mismatch_error, run
from tritonq.backends.cpu.layers import layer_job
from tritonq.backends.cpu.library import DTYPES, FUNCTIONS
from tritonq.backends.protocol import Context, DecoderCall
from tritonq.core.attention import SCALE_BYTES, Attention, Pages, Positions, Storage
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.decoder import Half, Projection, Router, check_stack
from tritonq.core.errors import InputError
from tritonq.core.spec import Norm


def attention(library: ctypes.CDLL, spec: Attention) -> DecoderCall:
    job = Job("Call", features=spec.inputs)
    job.refer_to(attention=_attention_job(spec))
    return _bind(library.attend, job, [spec], FLOAT_DTYPES, spec.heads * spec.size)


def turn(library: ctypes.CDLL, qkv: Tensor, spec: Attention, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    (batch, tokens, _), out = qkv.shape, qkv.new_empty(qkv.shape)
    positions, context = _check_positions(Positions(cos, sin), batch, tokens).job, Job("Context")
    if positions.fields.turned > spec.size:
        raise InputError(f"a rotary embedding of {positions.fields.turned} channels cannot turn heads of {spec.size}")
    context.refer_to(positions=positions)
    job = Job("Call", batch=batch, tokens=tokens, features=spec.inputs, out=out.data_ptr())
    job.point("x", qkv, batch * tokens * spec.inputs, FLOAT_DTYPES, "dtype")
    job.refer_to(attention=_attention_job(spec), contexts=context)
    job.run(library.turn)
    return out


def stack(library: ctypes.CDLL, halves: Sequence[Half], features: int, dtype: torch.dtype) -> DecoderCall:
    check_stack(halves, features, dtype)
    job = Job("Call", features=features, count=len(halves))
    job.refer_to_array("halves", list(map(_half_job, halves)))
    attentions = [half.attention for half in halves if half.attention is not None]
    return _bind(library.run_stack, job, attentions, (dtype,), features)


def _bind(
    function: Kernel, job: Job, specs: list[Attention], dtypes: Sequence[torch.dtype], outputs: int
) -> DecoderCall:
    features, heads = job.fields.features, [(spec.kv_heads, spec.size, spec.heads, spec.is_cross) for spec in specs]

    def call(x: Tensor, contexts: Sequence[Context]) -> Tensor:
        x = x.contiguous()
        if not (x.dim() == 3 and x.shape[2] == features and x.dtype in dtypes and x.is_cpu and x.data_ptr()):
            raise mismatch_error("input", x, f"{features} values of {' or '.join(map(str, dtypes))} for each token")
        batch, tokens, _ = x.shape
        words, kept = _context_words(contexts, heads, batch, tokens)  # noqa: RUF059 (it keeps the jobs alive)
        fields, out = type(job.fields).from_buffer_copy(job.fields), x.new_empty((batch, tokens, outputs))
        fields.batch, fields.tokens, fields.dtype = batch, tokens, DTYPES[x.dtype]
        fields.x, fields.out, fields.contexts = x.data_ptr(), out.data_ptr(), words.buffer_info()[0]
        run(function, fields)
        for view, _ in contexts:
            if type(view.length) is Tensor:
                view.length.add_(tokens)
        return out

    return call


class _Checked(NamedTuple):
    """The job of a storage, of positions or of pages, with the two sizes that each call must check.

    `shape` and `extent` are (sequences, heads, size) and the number of slots for a storage; (rotary dimension, the
    bias's shape) and the mask's width for positions; and (1, tokens) and the number of slots in use for pages.
    """

    address: int
    shape: Any
    extent: int
    job: Job


def _checked(job: Job, shape: Any, extent: int) -> _Checked:
    return _Checked(ctypes.addressof(job.fields), shape, extent, job)


def _context_words(
    contexts: Sequence[Context], heads: list[tuple[int, int, int, bool]], batch: int, tokens: int
) -> tuple["array.array[int]", dict[int, _Checked]]:
    """An array of `Context` structs, and the jobs that it points to. Layers share their positions and their pages."""
    words: list[int] = []
    kept: dict[int, _Checked] = {}
    for ((storage, start, given, pages), positions), sizes in zip(contexts, heads, strict=True):
        checked, length, (kv_heads, size, query_heads, is_cross) = storage.checked, int(given), sizes
        storage_at, shape, capacity, _ = checked if type(checked) is _Checked else _check_storage(storage)
        if id(positions) not in kept:
            kept[id(positions)] = _check_positions(positions, batch, tokens)
        positions_at, (rotary_dim, bias), mask_width, _ = kept[id(positions)]
        if pages is None:
            pages_at, available, end = 0, capacity - start, length if is_cross else length + tokens
            fits = start >= 0 <= length and 0 < end <= (mask_width or available) <= available
            fits = fits and not (is_cross and type(given) is Tensor)
            fits = fits and (bias is None or (bias[0] == query_heads and bias[2] >= (mask_width or end)))
        else:
            if id(pages) not in kept:
                kept[id(pages)] = _check_pages(pages)
            pages_at, rows, used, _ = kept[id(pages)]
            fits = rows == (batch, tokens) and used <= capacity and not (mask_width or bias or is_cross)
        if not (fits and rotary_dim <= size and shape == (batch, kv_heads, size)):
            wanted = f"{kv_heads} heads of {size} for all the tokens of its {batch} sequences, and of their mask"
            raise mismatch_error("cache", storage.keys, wanted)
        words += (storage_at, start, length, pages_at, positions_at)
    return array.array("q", words), kept


def _check_storage(storage: Storage) -> _Checked:
    keys, values, dtype = storage.keys, storage.values, storage.keys.dtype
    is_alike = (keys.shape, keys.stride(), dtype) == (values.shape, values.stride(), values.dtype)
    if not (is_alike and keys.dim() == 4 and keys.stride(3) == 1 and dtype in FLOATS_OR_CODES):
        raise mismatch_error("cache", keys, "keys and values of one layout")
    if not (keys.is_cpu and values.is_cpu and keys.data_ptr() and values.data_ptr()):
        raise mismatch_error("cache", keys, "keys and values")
    sequences, heads, slots, size = keys.shape
    size -= SCALE_BYTES * (dtype == torch.int8)
    job = Job("Storage", keys=keys.data_ptr(), values=values.data_ptr(), dtype=DTYPES[dtype])
    job.fields.sequence_stride, job.fields.head_stride, job.fields.slot_stride, _ = keys.stride()
    job.point("key_offset", storage.key_offset if dtype == torch.int8 else None, heads * size, FLOAT32)
    storage.checked = _checked(job, (sequences, heads, size), slots)
    return storage.checked


def _check_positions(positions: Positions, batch: int, tokens: int) -> _Checked:
    cos, sin, query_scale, mask, is_causal, bias = positions
    job = Job("Positions", is_causal=is_causal)
    fields = job.fields
    if cos is not None:
        *rows, fields.turned = cos.shape
        if rows not in ([1, tokens], [batch, tokens]) or fields.turned % 2 or sin is None:
            raise mismatch_error("rotary embedding", cos, f"{tokens} positions for each sequence")
        job.point("cos", cos, cos.numel(), FLOAT_DTYPES, "rotary_dtype")
        job.point("sin", sin, cos.numel(), (cos.dtype,))
        fields.rotary_rows = rows[0] * tokens
    job.point("query_scale", query_scale, batch * tokens, FLOAT32)
    if mask is not None:
        if not (mask.dim() == 4 and len(mask) in (1, batch) and mask.shape[1:3] in ((1, 1), (1, tokens))):
            raise mismatch_error("attention mask", mask, f"a row for each of {tokens} tokens")
        mask = mask[:1] if mask.stride(0) == 0 else mask  # so that no copy is made for each sequence
        job.point("mask", mask, mask.numel(), (torch.bool, *FLOAT_DTYPES), "mask_dtype")
        sequences, _, queries, fields.mask_width = mask.shape
        fields.mask_stride = queries * fields.mask_width * (sequences > 1)
        fields.mask_token_stride = fields.mask_width * (queries > 1)
    if bias is not None:
        if bias.dim() != 3 or bias.shape[1] != tokens:
            raise mismatch_error("attention bias", bias, f"a row for each head and each of {tokens} tokens")
        job.point("bias", bias, bias.numel(), FLOAT_DTYPES, "bias_dtype")
        fields.bias_width = bias.shape[2]
    return _checked(job, (fields.turned, None if bias is None else bias.shape), fields.mask_width)


def _check_pages(pages: Pages) -> _Checked:
    job, count = Job("Pages", sequences=len(pages.query_starts) - 1), len(pages.query_starts)
    for name, tensor in zip(Pages._fields, pages.tables, strict=False):
        job.point(name, tensor, len(tensor) if name == "slots" else count, (torch.int64,))
    rows, keys, slots = (tensor.numpy() for tensor in pages.tables)
    new, seen = rows[1:] - rows[:-1], keys[1:] - keys[:-1]
    if rows[0] or min(keys[0], slots.min(), len(slots) - keys[-1]) < 0 or (new < 0).any() or (seen < new).any():
        raise mismatch_error("pages", pages.slots, "a slot for each token of each sequence")
    return _checked(job, (1, rows[-1]), slots.max() + 1)


def _numbers(record: Norm | Attention | Router) -> dict[str, float]:
    """The record's numbers by name. The C structs use the same names."""
    kinds = type(record).__annotations__
    return {name: kinds[name](value) for name, value in record._asdict().items() if kinds[name] in (int, float, bool)}


def _norm_job(norm: Norm | None) -> Job | None:
    if norm is None:
        return None
    job = Job("Norm", kind=FUNCTIONS[norm.kind], **_numbers(norm))
    job.point_alike({"weight": norm.weight, "bias": norm.bias}, norm.width, "dtype")
    return job


def _attention_job(spec: Attention) -> Job:
    if not spec.is_sound():
        raise InputError(f"{spec.heads} query heads, {spec.kv_heads} key heads and their norms do not fit each other")
    job = Job("Attention", **_numbers(spec))
    job.refer_to(query_norm=_norm_job(spec.query_norm), key_norm=_norm_job(spec.key_norm))
    job.point("sinks", spec.sinks, spec.heads, FLOAT_DTYPES, "sinks_dtype")
    return job


def _projection_job(projection: Projection | None, codes_dims: int = 2) -> Job | None:
    return None if projection is None else layer_job(*projection, codes_dims)


def _router_job(router: Router) -> Job:
    job, (experts, features) = Job("Router", **_numbers(router)), router.weight.shape
    job.point("weight", router.weight, experts * features, FLOAT_DTYPES, "dtype")
    job.point("bias", router.bias, experts, (router.weight.dtype,))
    job.point("choice_bias", router.choice_bias, experts, FLOAT_DTYPES, "choice_dtype")
    job.point("shared_gate", router.shared_gate, features, FLOAT_DTYPES, "shared_dtype")
    job.refer_to(**dict(zip(("shared_up", "shared_down"), map(_projection_job, router.shared), strict=False)))
    return job


def _half_job(half: Half) -> Job:
    job, codes_dims = Job("Half", scale=half.scale), 2 if half.router is None else 3
    job.refer_to(
        before=_norm_job(half.before),
        first=_projection_job(half.first, codes_dims),
        attention=None if half.attention is None else _attention_job(half.attention),
        router=None if half.router is None else _router_job(half.router),
        second=_projection_job(half.second, codes_dims),
        after=_norm_job(half.after),
    )
    return job
