"""Self-attention with its rotary embedding and cache write, in one native call."""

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
        qkv: Tensor,
        store: Tensor,
        length: int,
        scale: float,
        rotary: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor:
        """[batch, tokens, heads * size]: the new tokens attend to each other and to the `length` before them.

        Args:
            qkv: [batch, tokens, (heads + 2 * kv_heads) * size], the queries, keys and values side by side.
            store: [2, batch, kv_heads, room, size], the keys and the values. The new ones are written at `length`.
            rotary: cosines and sines [batch or 1, tokens, at most size], which turn the first channels of each head.
            mask: [batch or 1, 1, tokens or 1, length + tokens]: true where a token may be seen, or else floats to add.
            is_causal: whether each token sees none after it.
        """
        batch, tokens, features = qkv.shape
        qkv, dtype, shape, seen = qkv.contiguous(), qkv.dtype, store.shape, length + tokens
        if features != (heads + 2 * kv_heads) * size or not (batch and tokens and qkv.is_cpu and dtype in _FLOATS):
            raise misfit("query, key and value", qkv, f"{heads} + 2 x {kv_heads} heads of {size} floats for each token")
        fits = shape == (2, batch, kv_heads, room := shape[-2], size) and length >= 0 and seen <= room
        if not (fits and store.dtype == dtype and store.is_contiguous() and store.is_cpu):
            raise misfit("cache", store, f"keys and values of {dtype} with room for {seen} tokens")
        fields, out = copy(job.fields), qkv.new_empty((batch, tokens, heads * size))
        fields.qkv, fields.store, fields.out = qkv.data_ptr(), store.data_ptr(), out.data_ptr()
        fields.dtype, fields.batch, fields.tokens, fields.room, fields.length = (
            _FLOATS[dtype],
            batch,
            tokens,
            room,
            length,
        )
        fields.scale, fields.is_causal, fields.threads = scale, is_causal, threads()
        if rotary is not None:
            cos, sin = rotary[0].contiguous(), rotary[1].contiguous()
            sequences, positions, turned = shape = cos.shape
            fits = 0 < turned <= size and not turned % 2 and sequences in (1, batch) and positions == tokens
            if not (fits and sin.shape == shape and cos.dtype == sin.dtype == dtype and cos.is_cpu and sin.is_cpu):
                raise misfit("rotary embedding", cos, f"{tokens} positions of {dtype} for each sequence")
            fields.cos, fields.sin, fields.turned = cos.data_ptr(), sin.data_ptr(), turned
            fields.rotary_stride = tokens * turned * (sequences > 1)
        if mask is not None:
            mask = mask if mask.stride(-1) == 1 else mask.contiguous()
            if not (mask.dtype in (torch.bool, dtype) and mask.is_cpu and mask.shape[-1] == seen):
                raise misfit("attention mask", mask, f"{seen} values for each token")
            fields.mask_stride, _, fields.mask_token_stride, _ = mask.expand(batch, 1, tokens, seen).stride()
            fields.mask, fields.mask_dtype = mask.data_ptr(), DTYPES[mask.dtype]
        if run(fields):
            raise out_of_memory()
        return out

    return call


_FLOATS = {dtype: DTYPES[dtype] for dtype in FLOAT_DTYPES}
