"""Self-attention with its rotary embedding and cache write, in one native call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.backends.cpu.jobs import Job, misfit, out_of_memory
from tritonq.backends.cpu.layers import layer_job
from tritonq.backends.cpu.library import DTYPES
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.errors import InputError
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight

_FLOATS = {dtype: DTYPES[dtype] for dtype in FLOAT_DTYPES}


def attend(
    library: Any,
    heads: int,
    kv_heads: int,
    size: int,
    norms: Sequence[tuple[Tensor | None, float, float]] = (),
    block: Sequence[tuple[LayerSpec, QuantizedWeight, NormWeights]] = (),
) -> Callable[..., Tensor]:
    """`norms` has the weight, epsilon and offset of an RMS norm for each query head, and of one for each key head.

    With `block`, the four linear layers of a pre-norm decoder block, the call takes that block's input in place of
    `qkv`, and gives its output.
    """
    if min(heads, kv_heads, size) < 1 or heads % kv_heads:
        raise InputError(f"{heads} query heads of {size} channels cannot share {kv_heads} key heads")
    job = Job("Attention", heads=heads, kv_heads=kv_heads, size=size, has_norms=bool(norms))
    for name, (weight, eps, offset) in zip(("query", "key"), norms, strict=False):
        job.point(f"{name}_weight", weight, size, FLOAT_DTYPES, f"{name}_dtype")
        setattr(job.fields, f"{name}_eps", eps)
        setattr(job.fields, f"{name}_offset", offset)
    inputs, outputs, dtypes = (heads + 2 * kv_heads) * size, heads * size, _FLOATS
    if block:
        project, output, up, down = jobs = [layer_job(*layer, codes_dims=2) for layer in block]
        hidden, dtype = project.fields.x_stride, block[0][0].out_dtype
        wanted = [(hidden, inputs), (outputs, hidden), (hidden, down.fields.x_stride), (up.fields.n, hidden)]
        if [(own.fields.x_stride, own.fields.n) for own in jobs] != wanted or any(
            spec.out_dtype != dtype or spec.x_scale is not None for spec, _, _ in block
        ):
            raise InputError("the sizes or dtypes of a decoder block's layers do not fit each other")
        job.refer_to(project=project, output=output, up=up, down=down)
        inputs, outputs, dtypes = hidden, hidden, {dtype: _FLOATS[dtype]}
    copy, threads = type(job.fields).from_buffer_copy, torch.get_num_threads
    run = library.run_block if block else library.attend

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
        if features != inputs or not (batch and tokens and qkv.is_cpu and dtype in dtypes):
            raise misfit("input", qkv, f"{inputs} floats for each token")
        fits = shape == (2, batch, kv_heads, room := shape[-2], size) and length >= 0 and seen <= room
        if not (fits and store.dtype == dtype and store.is_contiguous() and store.is_cpu):
            raise misfit("cache", store, f"keys and values of {dtype} with room for {seen} tokens")
        fields, out = copy(job.fields), qkv.new_empty((batch, tokens, outputs))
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
