"""What the blocks of diffusion transformers share: modulated steps, and attention in which every token sees all."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tritonq import backends
from tritonq.blocks.planner import UNKNOWN, NotFusableError, Planner
from tritonq.blocks.step import Members, Step
from tritonq.core.attention import Attention, CacheView, Positions, Storage, turn
from tritonq.introspect import denoisers, fingerprints, hooks
from tritonq.ops.checks import needs_dispatcher

#: Stand-ins for the activation that diffusers' feed-forward module calls as a function.
_GELUS = {approximation: nn.GELU(approximation) for approximation in ("none", "tanh")}


def check_block(block: nn.Module, planner: Planner) -> None:
    if hooks.is_patched(block) and not planner.ignores_hooks:
        raise NotFusableError(block, "is patched, as by a cache or by offloading")


def inline_attention(module: nn.Module, body: str, processor: str, planner: Planner) -> None:
    planner.inline(module, body)
    if (obstacle := planner.rely_on(denoisers.processor_obstacle, module.processor, processor)) is not None:
        raise NotFusableError(module, obstacle)


def output_layer(attention: Any, planner: Planner) -> nn.Module:
    planner.inspected.append(attention.to_out)
    planner.skip(attention.to_out[1])
    return attention.to_out[0]


def modulated(planner: Planner, norm: Any, *layers: nn.Module, activation: nn.Module | None = None) -> Step:
    """`activation(layers(norm(x) * (1 + scale) + shift))`"""
    step = planner.step_of(Members(norm, None, layers, None, False, activation, is_modulated=True))
    if norm.weight is not None or getattr(norm, "bias", None) is not None:
        raise NotFusableError(norm, "has weights beside its modulation")
    return step


def gated(planner: Planner, layer: nn.Module) -> Step:
    """`residual + gain * layer(x)`"""
    return planner.step_of(Members(None, None, (layer,), None, True, None, is_modulated=True))


class FeedForward:
    """`x + gain * module(norm(x) * (1 + scale) + shift)`, in two int8 calls."""

    def __init__(self, module: Any, norm: nn.Module, planner: Planner) -> None:
        planner.inline(module, "FeedForward")
        planner.inspected.append(module.net)
        first, dropout, second, *rest = module.net
        planner.inline(first, "diffusers.GELU")
        if fingerprints.method_name(first, "gelu") != "diffusers.GELU.gelu" or first.approximate not in _GELUS:
            raise NotFusableError(first, UNKNOWN)
        for skipped in (dropout, *rest):
            planner.skip(skipped)
        self._up = modulated(planner, norm, first.proj, activation=_GELUS[first.approximate])
        self._down = gated(planner, second)

    def __call__(self, x: Tensor, shift: Tensor, scale: Tensor, gain: Tensor) -> Tensor:
        return self._down.with_gain(self._up.with_modulation(x, shift, scale), x, gain)


class Heads:
    """The attention of one module, on the output of `step`: its queries, keys and values, or its queries alone."""

    def __init__(self, planner: Planner, step: Step, heads: int, norms: Sequence[nn.Module], each_head: bool) -> None:
        """`norms` has that of the queries; and that of the keys, unless it is a cross-attention."""
        layer, is_cross = step.members.layers[0], len(norms) == 1
        size = sum(step.sizes) // (heads if is_cross else 3 * heads)
        query_norm, *key_norm = (planner.norm(norm, size if each_head else heads * size, layer) for norm in norms)
        self._plain = Attention(heads, heads, size, size**-0.5, turns_pairs=True, is_cross=is_cross)
        self._spec = self._plain._replace(query_norm=query_norm, key_norm=None if is_cross else key_norm[0])
        if len(set(step.sizes)) > 1 or self._spec.inputs != sum(step.sizes) or not self._spec.is_sound():
            raise NotFusableError(layer, "has heads that differ in size, or a norm that does not fit them")
        self._dtype, self._device, self._backend = layer.float_dtype, layer.compute_device, planner.backend(layer)

    def can_take(self, *inputs: object) -> bool:
        """Whether these are hidden states of one batch, in the dtype of the layers."""
        return all(
            isinstance(x, Tensor)
            and (x.dim(), x.dtype, x.device) == (3, self._dtype, self._device)
            and not x.is_nested
            and x.numel() > 0
            and x.shape[0] == inputs[0].shape[0]  # type: ignore[attr-defined]
            for x in inputs
        )

    def can_turn(self, tables: Sequence[Tensor], shape: tuple[int, ...]) -> bool:
        """Whether these are the two tables of a rotary embedding, with the leading dimensions `shape`."""
        wanted = (*shape, self._spec.size), self._device, True
        return len(tables) == 2 and all((x.shape, x.device, x.is_floating_point()) == wanted for x in tables)

    def turn(self, qkv: Tensor, cos: Tensor | None = None, sin: Tensor | None = None) -> Tensor:
        """Apply the norms, and the rotary embedding with these tables [tokens, size], in one pass."""
        tables = (None, None) if cos is None or sin is None else (cos.float()[None], sin.float()[None])
        backend = self._backend_for(qkv)
        return (turn if backend is None else backend.turn)(qkv, self._spec, *tables)

    def attend(self, turned: Tensor, memory: Sequence[Tensor] = ()) -> Tensor:
        """A cross-attention takes its keys and values as `memory`, each [batch, keys, heads * size]."""
        spec, backend, (batch, tokens, _) = self._plain, self._backend_for(turned), turned.shape
        parts = (turned, *memory) if memory else turned.chunk(3, dim=2)
        query, key, value = (part.unflatten(2, (spec.heads, -1)).transpose(1, 2) for part in parts)
        if backend is not None and tokens <= backend.attention_tokens:
            if memory:
                view = CacheView(Storage(key.contiguous(), value.contiguous()), length=key.shape[2])
            else:
                view = CacheView(Storage(key.new_empty(key.shape), key.new_empty(key.shape)))
            if (out := backend.attention(spec)(turned, [(view, Positions())])) is not None:
                return out
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(batch, tokens, -1)

    def _backend_for(self, x: Tensor) -> backends.Backend | None:
        return None if needs_dispatcher(x, None) else self._backend
