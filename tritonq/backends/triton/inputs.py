"""Describe a launcher's arguments without their memory, and make random ones that fit a description."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.backends.protocol import Context, Form
from tritonq.backends.triton import records
from tritonq.core.attention import Attention, CacheView, Pages, Positions, Storage, encode

#: The input of an example of attention, as [batch, tokens]. A paged one has the same tokens in one row.
EXAMPLE_TOKENS = (2, 3)

#: The cache lengths of the examples: a single program takes the first, and several share the second.
EXAMPLE_LENGTHS = (5, 531)

#: With scales of these sizes, outputs are near 1 and codes use their range. "scale" is a quantizer's static one.
_SCALES = {"weight_scale": 2.0**-16, "out_scale": 2.0**-5, "scale": 2.0**-5}


class Like(NamedTuple):
    """All that a kernel can be specialised on in a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # in elements, from a multiple of 16 bytes


def described(record: Any) -> Any:
    """The record with a `Like` for each tensor. It can be hashed and pickled."""
    return records.mapped(lambda x: Like(tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16 // x.itemsize), record)


class Maker:
    """Makes seeded inputs on a device. On the meta device they cost nothing."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self._device, self._seed = device, seed
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def filled(self, value: Any, name: str = "") -> Any:
        """A described record with a tensor for each `Like`. The name of its field tells what values it can hold."""
        if isinstance(value, Like):
            span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True))
            memory = self._values(name, value.offset + span, value.dtype)
            return memory.as_strided(value.shape, value.strides, value.offset)
        if not isinstance(value, tuple):
            return value
        names = getattr(value, "_fields", [name] * len(value))
        return getattr(value, "_make", tuple)(map(self.filled, value, names))

    def context(self, spec: Attention, form: Form, dtype: torch.dtype) -> Context:
        """An example of that form, for `EXAMPLE_TOKENS`. The seed picks its length."""
        (batch, tokens), length = EXAMPLE_TOKENS, EXAMPLE_LENGTHS[self._seed % len(EXAMPLE_LENGTHS)]
        is_paged, slots = form.cache == "paged", length + tokens + 70
        rows = (1, batch * tokens) if is_paged else (batch, tokens)
        offset = self._floats(torch.float32, spec.kv_heads, spec.size) if form.has_key_offset else None
        shape = (1, batch * slots, spec.kv_heads) if is_paged else (batch, spec.kv_heads, slots)
        memory = [self._floats(dtype, *shape, spec.size) for _ in range(2)]
        keys, values = (encode(part) if form.is_int8 else part for part in memory)
        if is_paged:
            starts = torch.arange(batch + 1, device=self._device)
            order = torch.arange(batch * slots, device=self._device).view(-1, batch).T.flip(1).flatten()
            pages = Pages(starts * tokens, starts * (length + tokens), order, tokens)
            view = CacheView(Storage(keys.transpose(1, 2), values.transpose(1, 2), offset), pages=pages)
        else:
            stored = torch.full((), length, device=self._device) if form.cache == "static" else length
            view = CacheView(Storage(keys, values, offset), 1, stored)
        cos = sin = mask = None
        if form.rotary is not None:
            angles = self._floats(form.rotary[1], *rows, form.rotary[0])
            cos, sin = angles.cos(), angles.sin()
        if form.mask is not None:  # it goes on past the new tokens
            is_cached = torch.arange(slots - 1, device=self._device) < length + tokens
            mask = (self._floats(torch.float32, batch, 1, tokens, slots - 1) > -1) & is_cached
            mask = mask if form.mask == torch.bool else mask.to(form.mask).log()
        query_scale = (
            self._values("query_scale", batch * tokens, torch.float32).view(rows) if form.scales_queries else None
        )
        bias = None if form.bias is None else self._floats(form.bias, spec.heads, tokens, slots - 1)
        return view, Positions(cos, sin, query_scale, mask, mask is None, bias)

    def _floats(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._values("", torch.Size(shape).numel(), dtype).view(shape)

    def _values(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        memory = torch.empty(count, dtype=dtype, device=self._device)
        if self._generator is None:
            return memory
        if not dtype.is_floating_point:  # codes; indices of experts; zero points and sums
            low, high = {torch.int8: (-128, 128), torch.int64: (0, 4)}.get(dtype, (-9, 9))
            return memory.random_(low, high, generator=self._generator)
        if name.endswith(("scale", "multiplier", "variance")):
            unit = _SCALES.get(name, 1.0)
            return memory.uniform_(unit / 2, unit, generator=self._generator)
        return memory.normal_(generator=self._generator)
