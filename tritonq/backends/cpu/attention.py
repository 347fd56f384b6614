"""A decode step's rotary embedding, cache write and attention, in one native call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.backends.cpu.jobs import Job, misfit, out_of_memory
from tritonq.backends.cpu.library import DTYPES
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.errors import InputError


def attend(
    library: Any, heads: int, kv_heads: int, size: int, norms: Sequence[tuple[Tensor | None, float, float]] = ()
) -> Callable[..., Tensor]:
    """`norms` has the weight, epsilon and offset of an RMS norm for each query head, and of one for each key head."""
    if min(heads, kv_heads, size) < 1 or heads % kv_heads:
        raise InputError(f"{heads} query heads of {size} channels cannot share {kv_heads} key heads")
    job = Job("Attention", heads=heads, kv_heads=kv_heads, size=size, has_norms=bool(norms))
    for name, (weight, eps, offset) in zip(("query", "key"), norms, strict=False):
        job.point(f"{name}_weight", weight, size, FLOAT_DTYPES, f"{name}_dtype")
        setattr(job.fields, f"{name}_eps", eps)
        setattr(job.fields, f"{name}_offset", offset)
    copy, run, threads = type(job.fields).from_buffer_copy, library.attend, torch.get_num_threads

    def call(
        qkv: Tensor, store: Tensor, length: int, scale: float, rotary: tuple[Tensor, Tensor] | None, mask: Tensor | None
    ) -> Tensor:
        """[batch, 1, heads * size]: one new token of each sequence attends to the `length` before it, and to itself.

        Args:
            qkv: [batch, 1, (heads + 2 * kv_heads) * size], the queries, keys and values side by side.
            store: [2, batch, kv_heads, room, size], the keys and the values. The new ones are written at `length`.
            rotary: cosines and sines [batch or 1, 1, at most size], which turn the first channels of each head.
            mask: [batch or 1, 1, 1, length + 1]: true where a token may be seen, or else floats to add to the scores.
        """
        _, batch, _, room, _ = shape = store.shape
        qkv, dtype = qkv.contiguous(), store.dtype
        if shape != (2, batch, kv_heads, room, size) or not (
            0 <= length < room and store.is_contiguous() and store.is_cpu
        ):
            raise misfit("cache", store, f"keys and values with room for {length + 1} tokens")
        if qkv.shape != (batch, 1, (heads + 2 * kv_heads) * size) or not (batch and qkv.is_cpu and qkv.dtype == dtype):
            raise misfit("query, key and value", qkv, f"one token for each sequence of the cache {list(shape)}")
        fields, out = copy(job.fields), qkv.new_empty((batch, 1, heads * size))
        fields.qkv, fields.store, fields.out = qkv.data_ptr(), store.data_ptr(), out.data_ptr()
        fields.dtype, fields.batch, fields.room, fields.length = _FLOATS[dtype], batch, room, length
        fields.scale, fields.threads = scale, threads()
        if rotary is not None:
            cos, sin = rotary[0].contiguous(), rotary[1].contiguous()
            turned, count = cos.shape[-1], cos.numel()
            fits = 0 < turned <= size and not turned % 2 and count in (turned, batch * turned) and sin.numel() == count
            if not (fits and cos.dtype == sin.dtype == dtype and cos.is_cpu and sin.is_cpu):
                raise misfit("rotary embedding", cos, f"one position of {dtype} for each sequence")
            fields.cos, fields.sin = cos.data_ptr(), sin.data_ptr()
            fields.turned, fields.rotary_stride = turned, turned * (count > turned)
        if mask is not None:
            mask, count, seen = mask.contiguous(), mask.numel(), length + 1
            if count not in (seen, batch * seen) or mask.dtype not in (torch.bool, dtype) or not mask.is_cpu:
                raise misfit("attention mask", mask, f"{seen} values for each sequence")
            fields.mask, fields.mask_dtype, fields.mask_stride = (
                mask.data_ptr(),
                DTYPES[mask.dtype],
                seen * (count > seen),
            )
        if run(fields):
            raise out_of_memory()
        return out

    return call


_FLOATS = {dtype: DTYPES[dtype] for dtype in FLOAT_DTYPES}
