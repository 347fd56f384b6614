"""Self-attention: two int8 calls around the model's own rotary embedding, cache and attention function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.integrations import attention_functions, bodies, kv_cache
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
        self._native: backends.Call | None = None
        if not torch.compiler.is_compiling() and layers[0].compute_device.type == "cpu":
            self._plan_native(module, backends.select(layers[0].compute_device), planner)

    def _plan_native(self, module: Any, backend: backends.Backend, planner: Planner) -> None:
        query, key, value = self._sizes
        if backend.attend is None or (module.training and self._family.dropout(module)):
            return
        if key != value or key % self._size or query % key or any(own.kind != "rms" for own in self._head_norms):
            return
        home = bodies.namespace(self.signature.namespace) if self._family.rotary else None
        if (unknown := attention_functions.unknown_function(home)) is not None:
            planner.obstacles.append((module, f"uses PyTorch's attention, as tritonq does not know this {unknown}"))
            return
        planner.remarks.append("attention is one native call, with any rotary embedding and cache write")
        norms = [(own.weight, own.eps, own.offset) for own in self._head_norms]
        self._native = backend.attend(query // self._size, key // self._size, self._size, norms)
        self._attends_prompts = backend.attends_prompts

    def __call__(
        self, module: Any, x: Tensor, residual: Tensor | None, arguments: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """`arguments` has all those of the module's forward but the input, by name. It is used up."""
        family, signature, home = self._family, self.signature, bodies.namespace(self.signature.namespace)
        named = {name: arguments.pop(name, None) for name in signature.names[1:]}
        mask, cache = named.get("attention_mask"), named.get(signature.cache)
        rotary = named["position_embeddings"] if family.rotary else None
        options, function = family.options(module) | arguments, attention_functions.function_of(module, home)
        qkv, out, weights = self._project(x), None, None
        if self._native is not None and attention_functions.is_plain(function, options):
            out = self._attend_natively(module, home, qkv, rotary, mask, cache, options)
        if out is None:
            query, key, value = (part.unflatten(-1, (-1, self._size)) for part in qkv.split(self._sizes, dim=-1))
            if family.head_norms:
                query, key = module.q_norm(query), module.k_norm(key)
            query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            if rotary is not None:
                query, key = home.apply_rotary_pos_emb(query, key, *rotary)
            if cache is not None:
                key, value = kv_cache.update(cache, key, value, module.layer_idx, named, arguments)
            dropout = family.dropout(module) if module.training else 0.0
            out, weights = function(module, query, key, value, mask, dropout=dropout, **options)
            out = out.reshape(*x.shape[:-1], -1)
        return self._output(out, residual) if self._output else out.contiguous(), weights

    def _attend_natively(
        self, module: Any, home: Any, qkv: Tensor, rotary: Any, mask: Any, cache: Any, options: dict[str, Any]
    ) -> Tensor | None:
        """None if the cache, the mask or the rotary embedding does not allow it."""
        shape, dtype, heads = qkv.shape, qkv.dtype, self._sizes[1] // self._size
        if len(shape) != 3 or 0 in shape or needs_dispatcher(qkv, None) or not (shape[1] == 1 or self._attends_prompts):
            return None
        batch, tokens, _ = shape
        if rotary is not None:
            cos, sin = rotary
            if not (cos.dtype == sin.dtype == dtype and cos.shape[:-1] in ((1, tokens), (batch, tokens))):
                return None
            if not attention_functions.is_usual_rotary(home.apply_rotary_pos_emb, home.rotate_half):
                return None
        layer, length = None, 0
        if cache is not None:
            if (layer := kv_cache.dynamic_layer(cache, module.layer_idx, qkv, heads, self._size)) is None:
                return None
            length = layer.keys.shape[2]
        is_causal = False
        if mask is not None:
            sizes: Any = mask.shape if type(mask) is Tensor and mask.dtype in (torch.bool, dtype) else ()
            if sizes[1:] not in ((1, 1, length + tokens), (1, tokens, length + tokens)) or sizes[0] not in (1, batch):
                return None
        elif tokens > 1:
            is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
            if is_causal and length:  # PyTorch would align the mask with the first key, not the last
                return None
        store = (
            qkv.new_empty((2, batch, heads, tokens, self._size)) if layer is None else kv_cache.extend(layer, tokens)
        )
        scale = self._size**-0.5 if options.get("scaling") is None else options["scaling"]
        return self._native(qkv, store, length, scale, rotary, mask, is_causal)  # type: ignore[misc]

    def can_take(self, arguments: dict[str, Any]) -> bool:
        """Whether the module's forward would take the branch that is written out here."""
        if self._family.rotary:
            return arguments.get("position_embeddings") is not None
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
