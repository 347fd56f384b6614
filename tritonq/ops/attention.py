"""Attention over a static cache as one registered op, for a step that is being compiled. It passes no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core.attention import Attention, CacheView, Positions, Storage, attend
from tritonq.core.spec import Norm

_CACHE = "Tensor(a!) keys, Tensor(b!) values, Tensor(c!) length, Tensor? key_offset"
_POSITIONS = "Tensor? cos, Tensor? sin, Tensor? query_scale, Tensor? mask, bool is_causal, Tensor? bias"
_SPEC = "int heads, int kv_heads, int size, float scale, bool turns_pairs, int window, float soft_cap, Tensor? sinks"
_NORM = "str {0}_kind, int {0}_width, float {0}_eps, Tensor? {0}_weight, Tensor? {0}_bias, float {0}_offset"
_NORMS = ", ".join(map(_NORM.format, ("query_norm", "key_norm")))
_NO_NORM = Norm("", 0, 0.0, None)


def attention(qkv: Tensor, spec: Attention, view: CacheView, positions: Positions) -> Tensor:
    """`core.attention.attend`, for a self-attention with a view from slot 0 whose length is a tensor."""
    storage, norms = view.storage, [_NO_NORM if norm is None else norm for norm in (spec.query_norm, spec.key_norm)]
    cache = storage.keys, storage.values, view.length, storage.key_offset
    settings = spec.heads, spec.kv_heads, spec.size, spec.scale, spec.turns_pairs, spec.window, spec.soft_cap
    return _op(qkv, *cache, *positions, *settings, spec.sinks, *norms[0], *norms[1])


def _run(qkv: Tensor, keys: Tensor, values: Tensor, length: Tensor, key_offset: Tensor | None, *rest: Any) -> Tensor:
    spec, context = _spec(rest[6:]), (CacheView(Storage(keys, values, key_offset), 0, length), Positions(*rest[:6]))
    out = backends.select(qkv.device).attention(spec)(qkv, [context])
    return attend(spec, qkv, *context) if out is None else out


def _fake(qkv: Tensor, *rest: Any) -> Tensor:
    spec = _spec(rest[10:])
    return qkv.new_empty((*qkv.shape[:2], spec.heads * spec.size))


def _spec(values: Sequence[Any]) -> Attention:
    norms = [Norm._make(fields) if fields[0] else None for fields in (values[8:14], values[14:])]
    return Attention._make((*values[:7], *norms, values[7], False))


_op = torch.library.custom_op(
    "tritonq::attention",
    _run,
    mutates_args=("keys", "values", "length"),
    schema=f"(Tensor qkv, {_CACHE}, {_POSITIONS}, {_SPEC}, {_NORMS}) -> Tensor",
)
_op.register_fake(_fake)
