"""Self-attention: two int8 calls around the model's own rotary embedding, cache and attention function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks.native_attention import NativeAttention, Request
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.integrations import attention_functions, bodies, kv_cache


class Family(NamedTuple):
    """How one body of attention differs from Llama's."""

    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str | None = "o_proj"
    head_size: str = "head_dim"
    rotary: bool = True
    head_norms: bool = False
    dropout: Callable[[Any], float] = lambda module: module.attention_dropout
    options: Callable[[Any], dict[str, Any]] = lambda module: {"scaling": module.scaling}  # for the attention function


def _config_window(module: Any) -> dict[str, Any]:
    return {"scaling": module.scaling, "sliding_window": getattr(module.config, "sliding_window", None)}


def _own_window(module: Any) -> dict[str, Any]:
    return {"scaling": module.scaling, "sliding_window": module.sliding_window}


_BERT = Family(("query", "key", "value"), None, "attention_head_size", False, dropout=lambda module: module.dropout.p)
_GPT2 = Family(("c_attn",), "c_proj", rotary=False, dropout=lambda module: module.attn_dropout.p)

FAMILIES = {
    "LlamaAttention": Family(),
    "MistralAttention": Family(options=_config_window),
    "Qwen2Attention": Family(options=_own_window),
    "Qwen3Attention": Family(head_norms=True, options=_own_window),
    "Gemma2Attention": Family(options=lambda module: _own_window(module) | {"softcap": module.attn_logit_softcapping}),
    "Gemma3Attention": Family(head_norms=True, options=_own_window),
    "Phi3Attention": Family(("qkv_proj",), options=_config_window),
    "GPT2Attention": _GPT2,
    "GPT2Attention 5.0": _GPT2._replace(options=lambda module: {}),
    "BertSelfAttention": _BERT,
    "ViTAttention": Family(rotary=False),
    "ViTSelfAttention 5.0": _BERT._replace(
        dropout=lambda module: module.dropout_prob,
        options=lambda module: {"scaling": module.scaling, "is_causal": module.is_causal},
    ),
}


class Attention:
    """It does not hold the module, which may be the one that keeps it."""

    def __init__(self, module: Any, body: str, planner: Planner, norm: Any = None, residual: bool = False) -> None:
        self._family = family = FAMILIES[body]
        self.signature = bodies.signature_of(module)
        self._is_gpt2 = body.startswith("GPT2")
        if self._is_gpt2:
            planner.skip(module.resid_dropout)
            if module.reorder_and_upcast_attn or module.is_cross_attention:
                raise NotFusableError(module, "is a cross-attention, or upcasts its scores")
        layers = [getattr(module, name) for name in family.inputs]
        self._project = planner.step(*layers, norm=norm)
        self._output = (
            None if family.output is None else planner.step(getattr(module, family.output), residual=residual)
        )
        self._size, self._sizes = getattr(module, family.head_size), self._project.sizes
        if len(layers) == 1:
            query = module.split_size if self._is_gpt2 else module.config.num_attention_heads * self._size
            self._sizes = [query, (self._sizes[0] - query) // 2, (self._sizes[0] - query) // 2]
        head_norms = (module.q_norm, module.k_norm) if family.head_norms else ()
        self._head_norms = [planner.norm(own, self._size, layers[0]) for own in head_norms]
        self._native: NativeAttention | None = None
        self._feed_forward: Callable[..., Tensor] | None = None
        if not torch.compiler.is_compiling() and layers[0].compute_device.type == "cpu":
            self._plan_native(module, backends.select(layers[0].compute_device), planner)

    def _plan_native(self, module: Any, backend: backends.Backend, planner: Planner) -> None:
        (query, key, value), size, family = self._sizes, self._size, self._family
        if backend.attend is None or (module.training and family.dropout(module)):
            return
        if key != value or key % size or query % key or any(own.kind != "rms" for own in self._head_norms):
            return
        home = bodies.namespace(self.signature.namespace)
        if (unknown := attention_functions.unknown_function(home if family.rotary else None)) is not None:
            planner.obstacles.append((module, f"uses PyTorch's attention, as tritonq does not know this {unknown}"))
            return
        self._native = NativeAttention(backend, query // size, key // size, size, self._head_norms)
        if attention_functions.is_plain(attention_functions.function_of(module, home), family.options(module)):
            planner.remarks.append("attention is one native call, where the cache and the mask allow")

    def continue_with(self, feed_forward: Callable[..., Tensor], planner: Planner) -> None:
        """From now on a call also runs `feed_forward(h, h)` on its result, and so gives a whole decoder block's."""
        self._feed_forward = feed_forward
        if self._native is not None and self._native.take_block(planner.steps) and planner.remarks:
            planner.remarks.append("for a decode step, that call takes in the whole block")

    def __call__(
        self, module: Any, x: Tensor, residual: Tensor | None, arguments: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """`arguments` has all those of the module's forward but the input, by name. It is used up."""
        family, signature, home = self._family, self.signature, bodies.namespace(self.signature.namespace)
        named = {name: arguments.pop(name, None) for name in signature.names[1:]}
        mask, cache = named.get("attention_mask"), named.get(signature.cache)
        rotary = named["position_embeddings"] if family.rotary else None
        options, function = family.options(module) | arguments, attention_functions.function_of(module, home)
        native = self._native if self._native is not None and attention_functions.is_plain(function, options) else None
        request = Request(module, home, rotary, mask, cache, options)
        if native is not None and (out := native.whole_block(x, request)) is not None:
            return out, None
        qkv, weights = self._project(x), None
        out = None if native is None else native.attention(qkv, request)
        if out is None:
            query, key, value = self._heads(module, home, qkv, rotary)
            if cache is not None:
                key, value = kv_cache.update(cache, key, value, module.layer_idx, named, arguments)
            dropout = family.dropout(module) if module.training else 0.0
            out, weights = function(module, query, key, value, mask, dropout=dropout, **options)
            out = out.reshape(*x.shape[:-1], -1)
        out = out.contiguous() if self._output is None else self._output(out, residual)
        return out if self._feed_forward is None else self._feed_forward(out, out), weights

    def _heads(self, module: Any, home: Any, qkv: Tensor, rotary: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The query and the key, both turned, and the value: each [batch, heads, tokens, size]."""
        counts = [size // self._size for size in self._sizes]
        heads = qkv.view(*qkv.shape[:-1], -1, self._size).transpose(1, 2)
        if rotary is not None and not self._family.head_norms and attention_functions.has_usual_rotary(home):
            both, value = heads.split_with_sizes([counts[0] + counts[1], counts[2]], 1)
            query, key = _turned(both, *rotary).split_with_sizes(counts[:2], 1)
            return query, key, value
        query, key, value = heads.split_with_sizes(counts, 1)
        if self._family.head_norms:
            query, key = module.q_norm(query), module.k_norm(key)
        if rotary is not None:
            query, key = home.apply_rotary_pos_emb(query, key, *rotary)
        return query, key, value

    def can_take(self, arguments: dict[str, Any]) -> bool:
        """Whether the module's forward would take the branch that is written out here."""
        if self._family.rotary:
            return arguments.get("position_embeddings") is not None
        cache = arguments.get(self.signature.cache)
        is_crossing = self._is_gpt2 and arguments.get("encoder_hidden_states") is not None
        return not is_crossing and not hasattr(cache, "self_attention_cache")


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The usual rotary embedding, in few launches. The query and the key go through it as one tensor."""
    if cos.shape[-1] < x.shape[-1]:
        return torch.cat([_turned(x[..., : cos.shape[-1]], cos, sin), x[..., cos.shape[-1] :]], dim=-1)
    first, second = x.chunk(2, dim=-1)
    if cos.shape[0] > 1:  # otherwise they broadcast over the heads as they are
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.addcmul(x * cos, torch.cat([-second, first], dim=-1), sin)


def plan(module: Any, body: str, planner: Planner) -> Callable[..., Any]:
    attention = Attention(module, body, planner)

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = attention.signature.bind(args, kwargs)
        if arguments is None or not attention.can_take(arguments):
            return NotImplemented
        return attention(module, arguments.pop("hidden_states"), None, arguments)

    return forward


PLANS = dict.fromkeys(FAMILIES, plan)
