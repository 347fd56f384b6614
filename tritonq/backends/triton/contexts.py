"""Turn the contexts of the attention op into the kernel's operands, and check all that the kernel trusts.

It runs for every layer and token, so a storage is checked once, and positions once for all the layers that share them.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.backends.protocol import Context, Form, has_memory
from tritonq.backends.triton.kernels.attention import MAX_SIZE, Operands
from tritonq.core.attention import SCALE_BYTES, Attention, Pages, Positions, Storage
from tritonq.core.config import FLOAT_DTYPES


class Checked(NamedTuple):
    """The operands of one launch, or a run of them."""

    values: tuple[Any, ...]
    words: tuple[int, ...]  # the same with each tensor as its address, for a replay
    facts: Hashable  # all else about them that a replay depends on


class _CheckedStorage(NamedTuple):
    operands: Checked
    heads: tuple[Any, ...]  # sequences, KV heads, their size, and the device
    dtype: torch.dtype
    is_by_head: bool  # laid out as a cache without pages must be
    is_by_slot: bool  # as a paged one must be


class _CheckedPositions(NamedTuple):
    operands: Checked
    rotary_dim: int
    mask_width: int
    bias: torch.Size | None


class _MismatchError(Exception):
    pass


def checked(specs: Sequence[Attention], contexts: Sequence[Context], x: Tensor) -> list[Checked] | None:
    """The operands of each attention, for an input of the batch, tokens, dtype and device of `x`; or None."""
    shared: dict[tuple[int, int], _CheckedPositions] = {}
    (batch, tokens, _), device, dtypes, found = x.shape, x.device, (x.dtype, torch.int8), []
    try:
        for spec, ((storage, start, length, pages), positions) in zip(specs, contexts, strict=True):
            if type(storage.checked) is not _CheckedStorage:
                storage.checked = _check_storage(storage)
            if (key := (id(positions), id(pages))) not in shared:
                shared[key] = _check_positions(positions, pages, x)
            cache, heads, dtype, is_by_head, is_by_slot = storage.checked
            rest, rotary_dim, mask_width, bias = shared[key]
            stored_length, length_at, room = None, 0, cache.words[-1] - start
            if isinstance(length, Tensor):  # the kernel checks its value
                _require(pages is None and not spec.is_cross and length.numel() == 1)
                _require(_is_readable(length, (torch.int64,), device))
                stored_length, length_at, length = length, length.data_ptr(), 0
            if pages is None:
                end = length if spec.is_cross else length + tokens
                fits = is_by_head and start >= 0 <= length and 0 < end <= (mask_width or room) <= room
                if bias is not None:
                    _require(
                        bias[0] == spec.heads and bias[2] >= (mask_width or (end if stored_length is None else room))
                    )
            else:
                fits = is_by_slot and not (mask_width or bias or spec.is_cross)
            is_alike = heads == (batch, spec.kv_heads, spec.size, device) and dtype in dtypes
            _require(fits and is_alike and rotary_dim <= spec.size)
            values = (*cache.values, start, length, stored_length, *rest.values)
            words = (*cache.words, start, length, length_at, *rest.words)
            found.append(Checked(values, words, (cache.facts, stored_length is None, rest.facts)))
    except _MismatchError:
        return None
    return found


def form_of(operands: Operands) -> Form:
    cos, mask = operands.cos, operands.mask
    return Form(
        "paged" if operands.slots is not None else "dynamic" if operands.stored_length is None else "static",
        is_int8=operands.keys.dtype == torch.int8,
        has_key_offset=operands.key_offset is not None,
        rotary=None if cos is None else (cos.shape[2], cos.dtype),
        scales_queries=operands.query_scale is not None,
        mask=None if mask is None else mask.dtype,
        bias=None if operands.bias is None else operands.bias.dtype,
    )


def packed(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it that is contiguous and starts on 16 bytes, as the compiled kernel expects."""
    is_packed = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_packed else tensor.clone(memory_format=torch.contiguous_format)


def _require(condition: object) -> None:
    if not condition:
        raise _MismatchError


def _is_readable(tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device) -> bool:
    """On the meta device, a launch is only compiled."""
    return tensor.dtype in dtypes and tensor.device == device and (has_memory(tensor) or device.type == "meta")


def _run_of(facts: Hashable, *values: Tensor | int | None) -> Checked:
    words = (value.data_ptr() if isinstance(value, Tensor) else value or 0 for value in values)
    return Checked(values, tuple(words), facts)


def _check_storage(storage: Storage) -> _CheckedStorage:
    keys, values, dtype, device = storage.keys, storage.values, storage.keys.dtype, storage.keys.device
    _require(keys.dim() == 4 and (keys.shape, keys.stride()) == (values.shape, values.stride()))
    _require(all(_is_readable(part, (dtype,), device) and part.data_ptr() % 16 == 0 for part in (keys, values)))
    sequences, heads, capacity, size = keys.shape
    offset = None
    if dtype == torch.int8:
        size, offset = size - SCALE_BYTES, storage.key_offset
        _require(size % SCALE_BYTES == 0)  # or the scales would not be aligned
    if offset is not None:
        _require(offset.shape == (heads, size) and _is_readable(offset, (torch.float32,), device))
        offset = packed(offset)
    _require(size <= MAX_SIZE)
    operands = _run_of((dtype, offset is None), keys, values, offset, capacity)
    is_by_slot = sequences == 1 and keys.transpose(1, 2).is_contiguous()
    return _CheckedStorage(operands, (sequences, heads, size, device), dtype, keys.is_contiguous(), is_by_slot)


def _check_positions(positions: Positions, pages: Pages | None, x: Tensor) -> _CheckedPositions:
    (batch, tokens, _), device, (cos, sin, query_scale, mask, is_causal, bias) = x.shape, x.device, positions
    rotary_dim, rotary_rows, mask_sizes = 0, 1, (0, 0, 0)
    if cos is not None and sin is not None:
        _require(cos.shape == sin.shape and cos.shape[:-1] in ((1, tokens), (batch, tokens)) and cos.shape[2] % 2 == 0)
        _require(_is_readable(cos, FLOAT_DTYPES, device) and _is_readable(sin, (cos.dtype,), device))
        cos, sin, rotary_dim, rotary_rows = packed(cos), packed(sin), cos.shape[2], len(cos) * tokens
    else:
        cos = sin = None
    if query_scale is not None:
        _require(query_scale.shape == (batch, tokens) and _is_readable(query_scale, (torch.float32,), device))
        query_scale = packed(query_scale)
    if mask is not None:
        _require(mask.dim() == 4 and len(mask) in (1, batch) and mask.shape[1:3] in ((1, 1), (1, tokens)))
        _require(_is_readable(mask, (torch.bool, *FLOAT_DTYPES), device))
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
        mask_sizes = mask.shape[3], mask.stride(0) * (len(mask) > 1), mask.stride(2) * (mask.shape[2] > 1)
        _require(max(mask_sizes[1], mask_sizes[2] * tokens) < 2**31)
    if bias is not None:
        _require(bias.dim() == 3 and bias.shape[1] == tokens and _is_readable(bias, FLOAT_DTYPES, device))
        bias = packed(bias)
    tables: Sequence[Tensor | None] = (None, None, None)
    work = batch, tokens
    if pages is not None:
        _require(all(table.dim() == 1 and _is_readable(table, (torch.int64,), device) for table in pages.tables))
        _require(len(pages.query_starts) == len(pages.key_starts) > 1)
        tables = [table.contiguous() for table in pages.tables]
        work = len(pages.query_starts) - 1, pages.longest or tokens
    dtypes = tuple(None if part is None else part.dtype for part in (cos, query_scale, mask, bias, tables[0]))
    numbers = rotary_rows, *mask_sizes, 0 if bias is None else bias.shape[2], int(is_causal), *work
    operands = _run_of((dtypes, rotary_dim, work), cos, sin, query_scale, mask, bias, *tables, *numbers)
    return _CheckedPositions(operands, rotary_dim, mask_sizes[0], None if bias is None else bias.shape)
