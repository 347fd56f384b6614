"""Attention as an op: its arguments, and its definition in plain PyTorch.

The op takes the queries, keys and values of the new tokens side by side, as [batch, tokens, (heads + 2 * kv_heads) *
size]. It appends the keys and values to a cache, and returns [batch, tokens, heads * size]. A cross-attention takes the
queries alone, and only reads the cache.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.core import reference
from tritonq.core.config import Prologue, Quantizer
from tritonq.core.spec import Norm

#: An entry of an int8 cache is the codes of one head, followed by the bytes of their fp32 scale.
SCALE_BYTES = 4


class Attention(NamedTuple):
    """The settings of one attention module, which stay the same from call to call."""

    heads: int
    kv_heads: int
    size: int
    scale: float
    turns_pairs: bool = False  # the rotary embedding pairs each channel with its neighbour, not one half with the other
    window: int = 0  # if it is not 0, a token sees only this many, itself included
    soft_cap: float = 0.0  # if it is not 0, scores become `soft_cap * tanh(scores / soft_cap)`
    query_norm: Norm | None = None  # applied to each head; or an RMS norm over all heads together
    key_norm: Norm | None = None
    sinks: Tensor | None = None  # [heads]: a score that takes part in the softmax, and has no value
    is_cross: bool = False

    @property
    def new_heads(self) -> int:
        """How many heads of keys, and as many of values, each token brings."""
        return 0 if self.is_cross else self.kv_heads

    @property
    def inputs(self) -> int:
        return (self.heads + 2 * self.new_heads) * self.size

    def is_sound(self) -> bool:
        norms = ((self.query_norm, self.heads), (self.key_norm, self.kv_heads))
        return (
            min(self.heads, self.kv_heads, self.size) > 0
            and self.heads % self.kv_heads == 0
            and not (self.is_cross and self.window)
            and all(
                norm is None or norm.width == self.size or (norm.kind, norm.width) == ("rms", heads * self.size)
                for norm, heads in norms
            )
        )


@dataclasses.dataclass(slots=True)
class Storage:
    """The memory of one layer's cache: [sequences, kv_heads, slots, entry], with one sequence if it is paged.

    Entries are floats, or int8 as `encode` makes them.
    """

    keys: Tensor
    values: Tensor
    key_offset: Tensor | None = None  # fp32 [kv_heads, size]: taken off each key before it becomes int8
    checked: Any = None  # a back end caches here the result of checking these tensors


class Pages(NamedTuple):
    """The layout of a paged batch, in int64. The new tokens of all its sequences are packed into one row.

    Tokens after those of the last sequence pad the row. They are not cached, and their output is 0.
    """

    query_starts: Tensor  # [sequences + 1]: where each sequence's new tokens start
    key_starts: Tensor  # [sequences + 1]: where each sequence's part of `slots` starts
    slots: Tensor  # the cache slot of every token of each sequence, with the new tokens last
    longest: int = 0  # no sequence has more new tokens; or 0, if that is not known

    @property
    def tables(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query_starts, self.key_starts, self.slots


class CacheView(NamedTuple):
    """Where tokens lie in a cache. Without pages, each sequence has `length` past tokens from slot `start` on.

    A cross-attention takes no pages, and its length is an int above 0.
    """

    storage: Storage
    start: int = 0
    length: int | Tensor = 0  # one int64 in a tensor is read on its device, and the op adds the new tokens to it
    pages: Pages | None = None


class Positions(NamedTuple):
    """The inputs that depend on the positions of the new tokens."""

    cos: Tensor | None = None  # [batch or 1, tokens, rotary_dim], for the first `rotary_dim` channels of each head
    sin: Tensor | None = None
    query_scale: Tensor | None = None  # fp32 [batch, tokens]
    # [batch or 1, 1, tokens or 1, keys]: true where a key may be seen, or floats to add. It may go on past the new
    # tokens, as that of a static cache does. A paged cache takes no mask.
    mask: Tensor | None = None
    is_causal: bool = False  # a token sees none after it
    bias: Tensor | None = None  # floats [heads, tokens, keys] to add to the scores; not with a paged cache


def encode(x: Tensor, offset: Tensor | None = None) -> Tensor:
    """Heads [..., kv_heads, tokens, size] as the entries of an int8 cache: rotated, with a scale for each."""
    size = x.shape[-1]
    values = x.detach().float() if offset is None else x.detach() - offset[:, None]
    codes, scales = reference.quantize(values.reshape(-1, size), Quantizer(size, True, block=size & -size))
    entries = torch.cat([codes, scales.view(torch.int8).view(-1, SCALE_BYTES)], dim=1)
    return entries.view(*x.shape[:-1], size + SCALE_BYTES)


def decode(entries: Tensor, offset: Tensor | None = None) -> Tensor:
    """The inverse of `encode`, in fp32."""
    size = entries.shape[-1] - SCALE_BYTES
    scales = entries[..., size:].flatten().clone().view(torch.float32).view(*entries.shape[:-1], 1)
    x = reference.rotate(entries[..., :size] * scales, size & -size)
    return x if offset is None else x + offset[:, None]


def turn(qkv: Tensor, spec: Attention, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    """The op's first step alone: its input, with the norms and the rotary embedding applied to queries and keys."""
    query, key, value = _heads(qkv.float(), spec)
    pairs = (query, spec.query_norm), (key, spec.key_norm)
    turned = [_apply_rope(normalized(heads, norm), cos, sin, spec.turns_pairs) for heads, norm in pairs]
    return torch.cat([*turned, value], dim=2).flatten(2).to(qkv.dtype)


def _heads(qkv: Tensor, spec: Attention) -> list[Tensor]:
    return qkv.unflatten(2, (-1, spec.size)).split([spec.heads, *[spec.new_heads] * 2], dim=2)


def attend(spec: Attention, qkv: Tensor, view: CacheView, positions: Positions) -> Tensor:
    (batch, tokens, _), storage, mask = qkv.shape, view.storage, positions.mask
    query, key, value = _heads(turn(qkv.float(), spec, positions.cos, positions.sin), spec)
    query = query * spec.scale
    if positions.query_scale is not None:
        query = query * positions.query_scale[:, :, None, None]
    query, key, value = (heads.flatten(0, 1).transpose(0, 1) for heads in (query, key, value))
    outs = []
    for sequence, rows, length, slots in _sequences(view, batch, tokens, spec.is_cross, mask):
        new = slots[length : length + rows.stop - rows.start]
        if not spec.is_cross:
            _write(storage.keys[sequence], key[:, rows], new, storage.key_offset)
            _write(storage.values[sequence], value[:, rows], new, None)
        keys, values = (
            _read(storage.keys[sequence], slots, storage.key_offset),
            _read(storage.values[sequence], slots, None),
        )
        sequence_mask = None if mask is None else mask[sequence % len(mask), 0]
        weights = _attention_weights(spec, query[:, rows], keys, length, sequence_mask, positions)
        outs.append((weights @ values.repeat_interleave(spec.heads // spec.kv_heads, dim=0)).transpose(0, 1))
    if isinstance(view.length, Tensor):
        view.length.add_(tokens)
    out = torch.cat(outs).flatten(1)
    return F.pad(out, (0, 0, 0, batch * tokens - len(out))).view(batch, tokens, -1).to(qkv.dtype)


def normalized(heads: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return heads
    prologue = Prologue(None, norm.weight, norm.bias, norm.kind, norm.eps, norm.offset)
    return reference.prepare(heads.reshape(-1, norm.width), prologue).view(heads.shape)


def _apply_rope(heads: Tensor, cos: Tensor | None, sin: Tensor | None, turns_pairs: bool) -> Tensor:
    if cos is None or sin is None:
        return heads
    x, rest = heads.tensor_split([cos.shape[-1]], dim=-1)
    first, second = (x[..., 0::2], x[..., 1::2]) if turns_pairs else x.chunk(2, dim=-1)
    partners = torch.stack([-second, first], dim=-1 if turns_pairs else -2).flatten(-2)
    return torch.cat([x * cos[:, :, None] + partners * sin[:, :, None], rest], dim=-1)


def _sequences(
    view: CacheView, batch: int, tokens: int, is_cross: bool, mask: Tensor | None
) -> Iterator[tuple[int, slice, int, Tensor]]:
    """For each sequence: its index in the storage, its input rows, its number of past tokens, and its keys' slots."""
    if (pages := view.pages) is None:
        length = int(view.length)
        count = length + (0 if is_cross else tokens) if mask is None else mask.shape[-1]
        slots = torch.arange(view.start, view.start + count, device=view.storage.keys.device)
        yield from ((i, slice(i * tokens, (i + 1) * tokens), length, slots) for i in range(batch))
        return
    rows, keys = (itertools.pairwise(starts.tolist()) for starts in (pages.query_starts, pages.key_starts))
    for (first, last), (start, end) in zip(rows, keys, strict=True):
        yield 0, slice(first, last), end - start - (last - first), pages.slots[start:end]


def _write(memory: Tensor, heads: Tensor, slots: Tensor, offset: Tensor | None) -> None:
    memory[:, slots] = encode(heads, offset) if memory.dtype == torch.int8 else heads.to(memory.dtype)


def _read(memory: Tensor, slots: Tensor, offset: Tensor | None) -> Tensor:
    return decode(memory[:, slots], offset) if memory.dtype == torch.int8 else memory[:, slots].float()


def _attention_weights(
    spec: Attention, query: Tensor, keys: Tensor, length: int, mask: Tensor | None, positions: Positions
) -> Tensor:
    """The softmax weights [heads, tokens, keys]. A token whose keys are all masked gets zeros."""
    scores = query @ keys.repeat_interleave(spec.heads // spec.kv_heads, dim=0).mT
    scores = spec.soft_cap * (scores / spec.soft_cap).tanh() if spec.soft_cap else scores
    scores = scores if positions.bias is None else scores + positions.bias[:, :, : keys.shape[1]]
    query_index, key_index = (torch.arange(heads.shape[1], device=keys.device) for heads in (query, keys))
    distance = length + query_index[:, None] - key_index
    masked = (distance < 0) & positions.is_causal | (distance >= spec.window) & (spec.window > 0)
    if mask is not None:
        scores, masked = (scores, masked | ~mask) if mask.dtype == torch.bool else (scores + mask, masked)
    sinks = scores.new_full((1,), -torch.inf) if spec.sinks is None else spec.sinks.float()
    scores = torch.cat([scores.masked_fill(masked, -torch.inf), sinks[:, None, None].expand(*scores.shape[:2], 1)], 2)
    return scores.softmax(dim=2)[..., :-1].masked_fill(scores.isneginf().all(dim=2, keepdim=True), 0)
