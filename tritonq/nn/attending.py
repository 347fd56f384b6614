"""What nn.MultiheadAttention does between its input projections and its output projection."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.core.errors import InputError
from tritonq.ops import bmm, quantize


class Call(NamedTuple):
    """The arguments of nn.MultiheadAttention's forward."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_padding_mask: Tensor | None = None
    need_weights: bool = True
    attn_mask: Tensor | None = None
    average_attn_weights: bool = True
    is_causal: bool = False


def attend(module: Any, call: Call, int8: bool = False) -> tuple[Tensor, Tensor | None]:
    """The output projection's input, and the attention weights, for a `call` with query, key and value projected."""
    q, k, v = call.query, call.key, call.value
    if not (q.dim() in (2, 3) and q.dim() == k.dim() and k.shape[:-1] == v.shape[:-1]):
        shapes = ", ".join(str(list(x.shape[:-1])) for x in (q, k, v))
        raise InputError(f"query, key and value do not fit each other: their leading sizes are {shapes}")
    batched, heads = q.dim() == 3, module.num_heads
    q, k, v = (x[None] if not batched else x if module.batch_first else x.transpose(0, 1) for x in (q, k, v))
    if len(q) != len(k):
        raise InputError(f"the query has a batch of {len(q)}, and the key of {len(k)}")
    keys = k.shape[1]
    if module.bias_k is not None:
        extra = (bias.to(k.dtype).expand(len(k), 1, -1) for bias in (module.bias_k, module.bias_v))
        k, v = (torch.cat(pair, dim=1) for pair in zip((k, v), extra, strict=True))
    if module.add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))

    fused, dropout, weights = not (int8 or call.need_weights), module.dropout * module.training, None
    causal = fused and call.is_causal and call.key_padding_mask is None and k.shape[2] == keys
    mask = None if causal else _mask(call, q, keys, k.shape[2] - keys)
    if fused:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    else:
        scores = (_int8_scores(q, k) if int8 else q @ k.mT) * q.shape[3] ** -0.5
        weights = F.dropout((scores if mask is None else scores + mask).softmax(dim=-1), dropout)
        out = _int8_mix(weights, v) if int8 else weights.to(v.dtype) @ v
        weights = (weights.mean(dim=1) if call.average_attn_weights else weights).to(q.dtype)
    out = out.transpose(1, 2).flatten(2)
    out = out[0] if not batched else out if module.batch_first else out.transpose(0, 1)
    return out, (weights if batched else weights[0]) if call.need_weights and weights is not None else None


def _mask(call: Call, q: Tensor, keys: int, extra_keys: int) -> Tensor | None:
    """What is added to the scores [batch, heads, queries, keys]."""

    def additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
        if mask.shape not in shapes:
            allowed = " or ".join(str(list(shape)) for shape in shapes)
            raise InputError(f"{name} has shape {list(mask.shape)}; it must be {allowed}")
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise InputError(f"{name} is {mask.dtype}; it must be bool or float")
        return q.new_zeros(mask.shape).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask.to(q.dtype)

    (batch, heads, queries, _), mask, attn_mask = q.shape, None, call.attn_mask
    if attn_mask is None and call.is_causal:
        attn_mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(1)
    if attn_mask is not None:
        mask = additive("attn_mask", attn_mask, [(queries, keys), (batch * heads, queries, keys)])
        mask = mask.unflatten(0, (batch, heads)) if mask.dim() == 3 else mask
    if call.key_padding_mask is not None:
        shape = (batch, keys) if call.query.dim() == 3 else (keys,)
        padding = additive("key_padding_mask", call.key_padding_mask, [shape]).view(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return F.pad(mask, (0, extra_keys)) if mask is not None and extra_keys else mask


def _int8_scores(q: Tensor, k: Tensor) -> Tensor:
    """Each token of each head has its own scale, and so has `bias_k`."""
    (q_codes, q_scale), (k_codes, k_scale) = (quantize(x.flatten(0, 1)) for x in (q, k))
    return bmm(q_codes, k_codes, q_scale, k_scale).unflatten(0, q.shape[:2])


def _int8_mix(weights: Tensor, v: Tensor) -> Tensor:
    """The values' scales, `bias_v`'s among them, lie along the sum, so they go into the weights.

    Those are never negative, so a zero point of -128 gives them all 256 codes.
    """
    codes, scale = quantize(v.flatten(0, 1))
    scaled = weights.flatten(0, 1) * scale[:, None, :]
    step = (scaled.amax(dim=2, keepdim=True) / 255).clamp(min=1e-37)
    shares = (scaled / step).nan_to_num_(0).round_().sub_(128).to(torch.int8)
    return bmm(shares, codes.mT, step, 1.0, x_zero_point=-128, out_dtype=v.dtype).unflatten(0, v.shape[:2])
