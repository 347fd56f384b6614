"""Self-attention: two int8 calls around the model's own rotary embedding, cache and attention function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.blocks.step import Step
from tritonq.integrations import attention_functions, bodies, kv_cache
from tritonq.ops.checks import needs_dispatcher

#: Up to this many sequences, a decode step is bound by the host, and a whole block goes into one native call.
_FEW_SEQUENCES = 16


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
        self._bind: Callable[..., backends.Call] | None = None
        self._native: backends.Call | None = None
        self._block: backends.Call | None = None
        self._block_steps: list[Step] = []
        self._feed_forward: Callable[..., Tensor] | None = None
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
        self._bind = functools.partial(backend.attend, query // self._size, key // self._size, self._size, norms)
        self._attends_prompts = backend.attends_prompts

    def continue_with(self, feed_forward: Callable[..., Tensor], planner: Planner) -> None:
        """From now on a call also runs `feed_forward(h, h)` on its result, and so gives a whole decoder block's."""
        self._feed_forward = feed_forward
        if self._bind is not None and len(steps := planner.steps) == 4 and _make_a_block(steps, self._sizes):
            self._block_steps = steps
            planner.remarks.append("a decode step of the whole block is one native call")

    def __call__(
        self, module: Any, x: Tensor, residual: Tensor | None, arguments: dict[str, Any]
    ) -> tuple[Tensor, Any]:
        """`arguments` has all those of the module's forward but the input, by name. It is used up."""
        family, signature, home = self._family, self.signature, bodies.namespace(self.signature.namespace)
        named = {name: arguments.pop(name, None) for name in signature.names[1:]}
        mask, cache = named.get("attention_mask"), named.get(signature.cache)
        rotary = named["position_embeddings"] if family.rotary else None
        options, function = family.options(module) | arguments, attention_functions.function_of(module, home)
        is_plain = self._bind is not None and attention_functions.is_plain(function, options)
        if is_plain and self._block_steps and self._is_decode_step(x):
            self._block = self._block or self._bind([step.as_one_layer() for step in self._block_steps])  # type: ignore[misc]
            if (out := self._attend_natively(self._block, module, home, x, rotary, mask, cache, options)) is not None:
                return out, None
        qkv, out, weights = self._project(x), None, None
        if is_plain:
            self._native = self._native or self._bind()  # type: ignore[misc]
            out = self._attend_natively(self._native, module, home, qkv, rotary, mask, cache, options)
        if out is None:
            query, key, value = self._heads(module, home, qkv, rotary)
            if cache is not None:
                key, value = kv_cache.update(cache, key, value, module.layer_idx, named, arguments)
            dropout = family.dropout(module) if module.training else 0.0
            out, weights = function(module, query, key, value, mask, dropout=dropout, **options)
            out = out.reshape(*x.shape[:-1], -1)
        out = out.contiguous() if self._output is None else self._output(out, residual)
        return out if self._feed_forward is None else self._feed_forward(out, out), weights

    def _is_decode_step(self, x: Any) -> bool:
        spec = self._project.spec
        if not (type(x) is Tensor and x.is_cpu and x.dtype == spec.out_dtype and not x.is_nested):
            return False
        return (shape := x.shape)[1:] == (1, spec.in_features) and shape[0] <= _FEW_SEQUENCES

    def _heads(self, module: Any, home: Any, qkv: Tensor, rotary: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The query and the key, both turned, and the value: each [batch, heads, tokens, size]."""
        counts, heads = (
            [size // self._size for size in self._sizes],
            qkv.view(*qkv.shape[:-1], -1, self._size).transpose(1, 2),
        )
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

    def _attend_natively(
        self,
        call: backends.Call,
        module: Any,
        home: Any,
        qkv: Tensor,
        rotary: Any,
        mask: Any,
        cache: Any,
        options: dict[str, Any],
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
            if not attention_functions.has_usual_rotary(home):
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
        return call(qkv, store, length, scale, rotary, mask, is_causal)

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


def _make_a_block(steps: list[Step], sizes: list[int]) -> bool:
    """Whether each step takes what the one before it gives, in one dtype, and has its weights in one buffer."""
    project, output, up, down = steps
    hidden, middle = project.spec.in_features, down.spec.in_features * (2 if down.spec.gate else 1)
    widths = (sum(output.sizes), up.spec.in_features, sum(down.sizes), output.spec.in_features, sum(up.sizes))
    is_alike = len({(step.spec.out_dtype, step.members.layers[0].compute_device) for step in steps}) == 1
    fits = widths == (hidden, hidden, hidden, sizes[0], middle) and sum(project.sizes) == sum(sizes)
    return fits and is_alike and all(step.as_one_layer() is not None for step in steps)


def plan(module: Any, body: str, planner: Planner) -> Callable[..., Any]:
    attention = Attention(module, body, planner)

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = attention.signature.bind(args, kwargs)
        if arguments is None or not attention.can_take(arguments):
            return NotImplemented
        return attention(module, arguments.pop("hidden_states"), None, arguments)

    return forward


PLANS = dict.fromkeys(FAMILIES, plan)
