"""Self-attention: two int8 calls around the model's own rotary embedding, cache and attention function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.integrations import bodies, kv_cache
from tritonq.ops.checks import needs_dispatcher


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
        self._output = family.output and planner.step(getattr(module, family.output), residual=residual)
        self._size, self._sizes = getattr(module, family.head_size), self._project.sizes
        if len(layers) == 1:
            query = module.split_size if self._is_gpt2 else module.config.num_attention_heads * self._size
            self._sizes = [query, (self._sizes[0] - query) // 2, (self._sizes[0] - query) // 2]
        head_norms = (module.q_norm, module.k_norm) if family.head_norms else ()
        self._head_norms = [planner.norm(own, self._size, layers[0]) for own in head_norms]
        self._decode = None
        if not torch.compiler.is_compiling() and self.signature.cache and family.output:
            self._decode = self._plan_decoding(module, layers[0].compute_device, planner)

    def _plan_decoding(self, module: Any, device: torch.device, planner: Planner) -> Callable[..., Tensor] | None:
        attend = backends.select(device).attend if device.type == "cpu" else None
        query, key, value = self._sizes
        if attend is None or (module.training and self._family.dropout(module)):
            return None
        if key != value or key % self._size or query % key or any(own.kind != "rms" for own in self._head_norms):
            return None
        if (obstacle := kv_cache.obstacle(self.signature.namespace if self._family.rotary else None)) is not None:
            planner.obstacles.append((module, f"decodes with PyTorch's attention, as {obstacle}"))
            return None
        planner.remarks.append("a decode step's rotary embedding, cache write and attention are one native call")
        norms = [(own.weight, own.eps, own.offset) for own in self._head_norms]
        return attend(query // self._size, key // self._size, self._size, norms)

    def __call__(
        self, module: Any, x: Tensor, residual: Tensor | None, arguments: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """`arguments` has all those of the module's forward but the input, by name. It is used up."""
        family, signature = self._family, self.signature
        named = {name: arguments.pop(name, None) for name in signature.names[1:]}
        mask, cache = named.get("attention_mask"), named.get(signature.cache)
        rotary = named["position_embeddings"] if family.rotary else None
        options, function = family.options(module), kv_cache.attention_function(module, signature.namespace)
        qkv, out, weights = self._project(x), None, None
        if self._decode is not None and qkv.shape[1:-1] == (1,) and not needs_dispatcher(qkv, None):
            shape = (len(qkv), self._sizes[1] // self._size, self._size)
            namespace = signature.namespace if family.rotary else None
            if kv_cache.is_plain_step(function, namespace, qkv, rotary, options, arguments):
                scale = options.get("scaling")
                scale = self._size**-0.5 if scale is None else scale
                out = kv_cache.decode(self._decode, cache, module.layer_idx, shape, qkv, scale, rotary, mask)
        if out is None:
            query, key, value = (part.unflatten(-1, (-1, self._size)) for part in qkv.split(self._sizes, dim=-1))
            if family.head_norms:
                query, key = module.q_norm(query), module.k_norm(key)
            query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            if family.rotary:
                query, key = bodies.namespace(signature.namespace).apply_rotary_pos_emb(query, key, *rotary)  # type: ignore[misc]
            if cache is not None:
                key, value = kv_cache.update(cache, key, value, module.layer_idx, named, arguments)
            dropout = family.dropout(module) if module.training else 0.0
            out, weights = function(module, query, key, value, mask, dropout=dropout, **options, **arguments)
            out = out.reshape(*x.shape[:-1], -1)
        return self._output(out, residual) if self._output else out.contiguous(), weights

    def can_take(self, arguments: dict[str, Any]) -> bool:
        """Whether the module's forward would take the branch that is written out here."""
        if self._family.rotary:
            return "position_embeddings" in arguments
        cache = arguments.get(self.signature.cache)
        is_crossing = self._is_gpt2 and arguments.get("encoder_hidden_states") is not None
        return not is_crossing and not hasattr(cache, "self_attention_cache")


def plan(module: Any, body: str, planner: Planner) -> Callable[..., Any]:
    attention = Attention(module, body, planner)

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = attention.signature.bind(args, kwargs)
        if arguments is None or not attention.can_take(arguments):
            return NotImplemented
        return attention(module, arguments.pop("hidden_states"), None, arguments)

    return forward


PLANS = dict.fromkeys(FAMILIES, plan)
