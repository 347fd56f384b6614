"""Attention: two int8 calls around the attention op, or around the model's own rotary embedding and function."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.blocks import int8_cache
from tritonq.blocks.layouts import Arguments, SelfAttention, layout_of
from tritonq.blocks.native import Memory, Native, NativeAttention, Shape
from tritonq.blocks.planner import Planner
from tritonq.blocks.step import Step
from tritonq.introspect import attention_functions, fingerprints, kv_cache
from tritonq.introspect.attention_functions import has_usual_rotary


class Attention:
    """The fused attention of one module. It keeps no reference to the module, since the module may cache it."""

    def __init__(
        self,
        module: Any,
        layout: SelfAttention,
        planner: Planner,
        norm: nn.Module | None = None,
        residual: bool = False,
    ) -> None:
        self._layout, self.signature, first = layout, fingerprints.signature_of(module), layout.inputs[0]
        planner.inspected += list(module.children())  # the compiler of torch 2.11 cannot add a generator
        if layout.after is not None:
            planner.skip(layout.after)
        self.project = planner.step(*layout.inputs[: 1 if layout.is_cross else None], norm=norm)
        outputs = self.project.sizes
        self._memory: Memory | None = None
        if layout.is_cross:
            step = planner.step(*layout.inputs[1:])
            outputs = outputs + step.sizes
            self._memory = functools.partial(_memory, step, layout.size, module.layer_idx, self.signature.cache)
        self.output = None if layout.output is None else planner.step(layout.output, residual=residual)
        self._sizes = sizes = layout.split(outputs)
        widths = [layout.size] * 2 if layout.norms_each_head else sizes
        norms = [planner.norm(head_norm, widths[i], first) for i, head_norm in enumerate(layout.norms)]
        self._plan_native = functools.partial(
            NativeAttention, layout=layout, sizes=sizes, norms=norms, layer=first, memory=self._memory
        )
        self.native: NativeAttention | None = None
        self._op: Native | None = None
        if (backend := planner.backend(first)) is not None and backend.attention_tokens:
            self.native = planner.attempt(lambda: self._plan_native(module, planner=planner))
            if self.native is not None:
                shape = Shape(sum(self.project.sizes), first.float_dtype, first.compute_device)
                self._op = Native(backend, shape, (), [self.native])

    def can_take(self, arguments: Arguments) -> bool:
        """Whether the module's forward, given these arguments, would take the branch that this class implements."""
        if self._layout.has_rotary:
            return arguments.get("position_embeddings") is not None
        return not hasattr(arguments.get(self.signature.cache), "self_attention_cache")

    def __call__(
        self, module: nn.Module, x: Tensor, residual: Tensor | None, arguments: Arguments, wants_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights if the model's attention function ran and returned them."""
        qkv, weights = self.project(x), None
        is_native = self._op is not None and not (wants_weights and self._op.attentions[0].is_eager)
        out = self._op(qkv, [arguments]) if is_native else None  # type: ignore[misc]
        if torch.compiler.is_compiling() and not (wants_weights or self._layout.is_cross):
            out = self._traced(module, qkv, arguments)
        if out is None:
            out, weights = self._in_pytorch(module, qkv, arguments)
            out = out.reshape(*x.shape[:-1], -1)
        return out.contiguous() if self.output is None else self.output(out, residual), weights

    def _traced(self, module: nn.Module, qkv: Tensor, arguments: Arguments) -> Tensor | None:
        """Our attention for one token on a static cache, which is the step that `generate` compiles."""
        if not (kv_cache.is_static(arguments.get(self.signature.cache)) and qkv.dim() == 3 and qkv.shape[1] == 1):
            return None
        planner = Planner()
        native = planner.attempt(lambda: self._plan_native(module, planner=planner))
        return None if native is None else native.traced(qkv, arguments)

    def _in_pytorch(self, module: Any, qkv: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        layout, signature = self._layout, self.signature
        modeling_module = fingerprints.namespace(signature.namespace)
        others = dict(arguments)
        mask = others.pop("attention_mask", None)
        named = {name: others.pop(name, None) for name in signature.names[1:]}
        rotary = named["position_embeddings"] if layout.has_rotary else None
        if self._memory is None:
            query, key, value = self._heads(modeling_module, qkv, rotary)
        else:
            query, key, value = qkv.unflatten(2, (-1, layout.size)).transpose(1, 2), *self._memory(arguments)
        options = layout.options(module)
        if "position_bias" in named:
            options["position_bias"] = named["position_bias"]
        if layout.query_scale is not None:
            query = query * layout.query_scale(module, named["position_ids"])[:, None, :, None].to(query.dtype)
            options["position_ids"] = named["position_ids"]
        if (cache := named.get(signature.cache)) is not None and not layout.is_cross:
            key, value = int8_cache.update(module, cache, key, value, named, others)
        options |= others  # a paged cache changes them
        function = attention_functions.function_of(module.config, modeling_module)
        dropout = layout.dropout * module.training
        return function(module, query, key, value, mask, dropout=dropout, **options)

    def _heads(
        self, modeling_module: ModuleType, qkv: Tensor, rotary: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The query, key and value, each [batch, heads, tokens, size], after the norms and the rotary embedding."""
        layout = self._layout
        counts = [size // layout.size for size in self._sizes]
        heads = qkv.view(*qkv.shape[:-1], -1, layout.size).transpose(1, 2)
        if rotary is not None and not layout.norms and has_usual_rotary(modeling_module, rotary[0], qkv):
            both, value = heads.split_with_sizes([counts[0] + counts[1], counts[2]], 1)
            query, key = _apply_rope(both, *rotary).split_with_sizes(counts[:2], 1)
            return query, key, value
        query, key, value = heads.split_with_sizes(counts, 1)
        if layout.norms:
            query, key = self._normalized(query, layout.norms[0]), self._normalized(key, layout.norms[1])
        if rotary is not None:
            query, key = modeling_module.apply_rotary_pos_emb(query, key, *rotary)
        return query, key, value

    def _normalized(self, heads: Tensor, norm: nn.Module) -> Tensor:
        if self._layout.norms_each_head:
            return norm(heads)
        return norm(heads.transpose(1, 2).flatten(2)).unflatten(2, (-1, self._layout.size)).transpose(1, 2)


def _memory(step: Step, size: int, index: int, cache_name: str, arguments: Arguments) -> tuple[Tensor, Tensor]:
    def project() -> list[Tensor]:
        parts = step(arguments["key_value_states"]).split(step.sizes, dim=2)
        return [part.unflatten(2, (-1, size)).transpose(1, 2) for part in parts]

    return kv_cache.for_cross_attention(arguments[cache_name], index, project, arguments)


def _apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The usual rotary embedding, in few launches. The query and the key go through it as one tensor."""
    if cos.shape[-1] < x.shape[-1]:
        return torch.cat([_apply_rope(x[..., : cos.shape[-1]], cos, sin), x[..., cos.shape[-1] :]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    if cos.shape[0] > 1:  # otherwise they broadcast over the heads as they are
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.addcmul(x * cos, torch.cat([-second, first], dim=-1), sin)


def plan(module: nn.Module, body: str, planner: Planner) -> Callable[..., Any]:
    attention = Attention(module, layout_of(module), planner)
    if attention.native is not None and not attention.native.is_eager:
        planner.remarks.append("attention is one native call")

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = attention.signature.bind(args, kwargs)
        if arguments is None or arguments.get("encoder_hidden_states") is not None or not attention.can_take(arguments):
            return NotImplemented
        return attention(module, arguments.pop("hidden_states"), None, arguments, wants_weights=True)

    return forward
