"""Run attention, or whole halves of blocks, as one call to a back end, whenever that gives the same result."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq import backends
from tritonq.backends.protocol import Context, Form
from tritonq.blocks import int8_cache
from tritonq.blocks.layouts import Arguments, SelfAttention
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.core.attention import Attention, CacheView, Positions, Storage
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.decoder import Half
from tritonq.core.spec import Norm
from tritonq.introspect import attention_functions, fingerprints, kv_cache, paged_cache
from tritonq.nn.layer import Int8Layer
from tritonq.ops.attention import attention as attention_op
from tritonq.ops.checks import needs_dispatcher

#: The keys and values of a cross-attention, from its arguments.
Memory = Callable[[Arguments], tuple[Tensor, Tensor]]

#: The layers of a cache that have reserved slots for a call, each with its view.
_Reserved = list[tuple[kv_cache.Adapter, CacheView]]


class _Request(NamedTuple):
    """The arguments of one call of an attention module, translated for the attention op."""

    positions: Positions
    cache: Any
    heads: kv_cache.Heads
    mask_width: int

    def fits(self, keys: int) -> bool:
        """Whether its mask and its bias are for that many keys."""
        return self.mask_width in (0, keys) and (self.positions.bias is None or self.positions.bias.shape[2] == keys)


class NativeAttention:
    """How the calls of one attention module map onto the attention op. It does not keep the module alive."""

    def __init__(
        self,
        module: Any,
        layout: SelfAttention,
        sizes: Sequence[int],
        norms: Sequence[Norm],
        planner: Planner,
        layer: Int8Layer,
        memory: Memory | None = None,
    ) -> None:
        """`layer` is one of its projections."""
        signature, options = fingerprints.signature_of(module), layout.options(module)
        modeling_module = fingerprints.namespace(signature.namespace)
        (query, key, value), size = sizes, layout.size
        selected = planner.rely_on(attention_functions.function_of, module.config, modeling_module)
        name = attention_functions.name_of(selected)
        function = attention_functions.FUNCTIONS.get(name)
        rotary = planner.rely_on(attention_functions.rotary_of, modeling_module) if layout.has_rotary else None
        if function is None or attention_functions.asks_for_more(options, ("scaling", *function.takes)):
            raise _fallback_error(module, "tritonq does not know its attention function")
        if "position_bias" in signature.names and "position_bias" not in function.reads:
            raise _fallback_error(module, "its attention function takes no bias")
        if layout.has_rotary and rotary is None:
            raise _fallback_error(module, "tritonq does not know its rotary embedding")
        if layout.is_decoder and (unknown := kv_cache.unknown_update()) is not None:
            raise _fallback_error(module, f"tritonq does not know this version of {unknown}")
        if module.training and layout.dropout:
            raise _fallback_error(module, "it is in training mode")
        applied, scale = {name: options.get(name) for name in function.reads}, options.get("scaling")
        self.spec = Attention(
            query // size,
            key // size,
            size,
            scale=size**-0.5 if scale is None else float(scale),
            turns_pairs=rotary is not None and rotary.turns_pairs,
            soft_cap=float(applied.get("softcap") or 0),
            query_norm=norms[0] if norms else None,
            key_norm=norms[1] if norms else None,
            sinks=planner.tensor(module, applied.get("s_aux"), (query // size,), device=layer.compute_device),
            is_cross=layout.is_cross,
        )
        if key != value or key % size or query % size or not self.spec.is_sound():
            raise _fallback_error(module, "its heads differ in size")
        self.module, self.index = weakref.ref(module), getattr(module, "layer_idx", 0)
        self.is_eager, self.is_int8 = function.is_eager, int8_cache.is_wanted(module)
        self._signature, self._rotary, self._query_scale = signature, rotary, layout.query_scale
        self._is_decoder, self._memory = layout.is_decoder and not layout.is_cross, memory
        self._is_causal = not function.is_eager and getattr(module, "is_causal", True)
        self.kind: object = None  # attentions of one kind can share a `_Request`
        if not torch.compiler.is_compiling():
            settings = (name, rotary, self._query_scale, self._is_causal, query, key, size, signature.names)
            self.kind = _interned(*settings, self.is_int8, layout.is_cross)

    @functools.cached_property
    def key_offset(self) -> Tensor | None:
        return int8_cache.key_offset(self.module()) if self.is_int8 else None

    def request(self, arguments: Arguments, x: Tensor) -> _Request | None:
        (batch, tokens, _), signature, cos, sin, scale = x.shape, self._signature, None, None, None
        cache, mask = arguments.get(signature.cache), arguments.get("attention_mask")
        if is_paged := cache is not None and not self.spec.is_cross and not kv_cache.is_plain(cache):
            if not paged_cache.is_paged(cache):
                return None
            cache, mask = paged_cache.Batch(cache, arguments, self.is_int8), None
        known = (*signature.names, "attention_mask", *(paged_cache.ARGUMENTS if is_paged else ()))
        if attention_functions.asks_for_more(arguments, known):
            return None
        if self._rotary is not None:
            if not _are_rotary_tables(tables := arguments["position_embeddings"], x):
                return None
            cos, sin = map(self._rotary.table, tables)
        if self._query_scale is not None:
            scale = self._query_scale(self.module(), arguments["position_ids"])
            scale = scale.to(x.dtype).float().expand(batch, tokens)
        if mask is not None and not _is_mask(mask, x, (x.dtype,) if self.is_eager else (x.dtype, torch.bool)):
            return None
        asked = None if self.is_eager else arguments.get("is_causal")
        is_causal = is_paged or (mask is None and tokens > 1 and bool(self._is_causal if asked is None else asked))
        if (bias := arguments.get("position_bias")) is not None and (
            is_paged or not _is_bias(bias, x, self.spec.heads)
        ):
            return None
        if is_causal and self.spec.is_cross:
            return None
        positions = Positions(cos, sin, scale, mask, is_causal, None if bias is None else bias[0])
        heads = kv_cache.Heads(batch, self.spec.kv_heads, self.spec.size, x.dtype, x.device)
        return _Request(positions, cache, heads, 0 if mask is None else mask.shape[3])

    def traced(self, qkv: Tensor, arguments: Arguments) -> Tensor | None:
        """The result of the registered op, for a call with a static cache that is being compiled."""
        if (request := self.request(arguments, qkv)) is None:
            return None
        view = kv_cache.static_view(request.cache, self.index, request.heads, self.is_int8)
        if view is None or not (request.mask_width and request.fits(view.storage.keys.shape[2])):
            return None
        return attention_op(qkv, self.spec, view, request.positions)

    def forms(self, arguments: Arguments, x: Tensor) -> list[Form]:
        """The form of its context with each kind of cache and mask, in calls that are otherwise like this one."""
        rotary, mask = None, x.dtype if self.is_eager else torch.bool
        if self._rotary is not None:
            if not _are_rotary_tables(tables := arguments["position_embeddings"], x):
                return []
            rotary = self._rotary.table(tables[0]).shape[-1], tables[0].dtype
        form = Form("dynamic", self.is_int8, self.key_offset is not None, rotary, self._query_scale is not None)
        if arguments.get("position_bias") is not None:
            form = form._replace(bias=x.dtype)
        forms = [form, form._replace(mask=mask)]
        if self._is_decoder:
            forms.append(form._replace(cache="static", mask=mask))
        if self._is_decoder and form.bias is None:
            forms.append(form._replace(cache="paged"))
        return forms

    def recall(self, request: _Request, arguments: Arguments) -> CacheView | None:
        """A view of a cross-attention's keys and values. It may cache them, as the module's own forward would."""
        assert self._memory is not None
        keys, values = self._memory(arguments)
        fits = request.heads.describes(keys, values) and keys.stride() == values.stride() and keys.stride(3) == 1
        return (
            CacheView(Storage(keys, values), 0, keys.shape[2])
            if fits and keys.numel() and request.fits(keys.shape[2])
            else None
        )

    def reserve(self, request: _Request, tokens: int, reserved: _Reserved) -> CacheView | None:
        """Reserve slots for `tokens` in its layer of a plain cache, and add that layer and its view to `reserved`."""
        positions, cache, heads, mask_width = request
        if (layer := kv_cache.layer_of(cache, self.index)) is None:
            return None
        if self.is_int8 and not layer.is_int8:
            int8_cache.prepare(self.module(), cache)
        if (reservation := layer.reserve(heads, tokens)) is None:
            return None
        view, width = reservation
        reserved.append((layer, view))
        if not request.fits(width):
            return None
        if mask_width:
            return view
        # Without a mask PyTorch shows every key, or aligns a causal one with the first key and not with the last.
        if isinstance(view.length, Tensor) and not view.length.is_cpu:  # reading it would wait for the device
            return None
        length = int(view.length)
        return view if (length == 0 if positions.is_causal else width == length + tokens) else None


@functools.lru_cache(maxsize=1024)
def _interned(*settings: object) -> object:
    return object()


def _fallback_error(module: nn.Module, reason: str) -> NotFusableError:
    return NotFusableError(module, f"uses PyTorch's attention, as {reason}")


def _are_rotary_tables(tables: Sequence[Tensor], x: Tensor) -> bool:
    (cos, sin), (batch, tokens, _) = tables, x.shape
    is_plain = all(type(part) is Tensor and part.dtype in FLOAT_DTYPES and part.device == x.device for part in tables)
    is_alike = is_plain and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
    return is_alike and cos.shape[:-1] in ((1, tokens), (batch, tokens))


def _is_mask(mask: object, x: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
    if type(mask) is not Tensor or mask.dtype not in dtypes or mask.device != x.device or mask.dim() != 4:
        return False
    return len(mask) in (1, len(x)) and mask.shape[1:3] in ((1, 1), (1, x.shape[1])) and mask.shape[3] > 0


def _is_bias(bias: object, x: Tensor, heads: int) -> bool:
    is_plain = type(bias) is Tensor and (bias.dtype, bias.device) == (x.dtype, x.device)
    return is_plain and bias.shape[:-1] == (1, heads, x.shape[1])  # type: ignore[attr-defined]


class Shape(NamedTuple):
    """The input that a native call takes."""

    features: int
    dtype: torch.dtype
    device: torch.device


class Native:
    """One call to a back end: `native(x, calls)`, where `calls` has the arguments of each attention.

    If the back end cannot take them, it does nothing and returns None.
    """

    def __init__(
        self,
        backend: backends.Backend,
        shape: Shape,
        halves: Sequence[Half],
        attentions: Sequence[NativeAttention] = (),
    ) -> None:
        """Without `halves` it is one attention alone."""
        self.backend, self.shape, self.halves, self.attentions = backend, shape, halves, attentions
        self.max_tokens = backend.attention_tokens if attentions else math.inf
        is_dense = any(half.first is not None and half.router is None for half in halves)
        self.max_rows = backend.stack_rows if is_dense else math.inf
        self._call: backends.DecoderCall | None = None
        self._is_compiled = backend.precompile is None or shape.device.type == "cpu"

    @staticmethod
    def joined(parts: Sequence["Native | None"]) -> "Native | None":
        """One call for all the parts. None if one is missing, their inputs differ, or two share a cache layer."""
        natives = [part for part in parts if part is not None]
        attentions = [attention for part in natives for attention in part.attentions]
        is_alike = len(natives) == len(parts) and len({part.shape for part in natives}) == 1
        if not is_alike or len({(attention.index, attention.spec.is_cross) for attention in attentions}) < len(
            attentions
        ):
            return None
        halves = [half for part in natives for half in part.halves]
        return Native(natives[0].backend, natives[0].shape, halves, attentions)

    def limits(self) -> str:
        """Its limits on tokens, as the end of a sentence for `report`."""
        limits = {"new tokens in a sequence": self.max_tokens, "tokens in all": self.max_rows}
        words = [f"{most} {name}" for name, most in limits.items() if most < math.inf]
        return f", for up to {' and '.join(words)}" if words else ""

    def __call__(self, x: Tensor, calls: Sequence[Arguments] = ()) -> Tensor | None:
        if type(x) is not Tensor or x.is_nested or x.dim() != 3 or needs_dispatcher(x, None):
            return None
        batch, tokens, features = x.shape
        if batch * tokens == 0 or (features, x.dtype, x.device) != self.shape:
            return None
        if not self._is_compiled:  # even for a prompt, which it may not take
            self._precompile(x, calls)
        longest = paged_cache.longest(calls[0], tokens) if calls and tokens > self.max_tokens else tokens
        if batch * tokens > self.max_rows or longest > self.max_tokens:
            return None
        if (reservation := self._reserve(x, calls)) is None:
            return None
        contexts, reserved = reservation
        if self._call is None:
            backend: Any = self.backend
            halves, shape = self.halves, self.shape
            self._call = backend.stack(halves, *shape[:2]) if halves else backend.attention(self.attentions[0].spec)
        if (out := self._call(x, contexts)) is not None:
            for layer, view in reserved:
                layer.commit(view, tokens)
        return out

    def _precompile(self, x: Tensor, calls: Sequence[Arguments]) -> None:
        pairs = zip(self.attentions, calls, strict=False)
        forms = [(attention.spec, form) for attention, arguments in pairs for form in attention.forms(arguments, x)]
        if self.backend.precompile is not None:
            self.backend.precompile(self.halves, forms, x)
        self._is_compiled = True

    def _reserve(self, x: Tensor, calls: Sequence[Arguments]) -> tuple[list[Context], _Reserved] | None:
        """The context of each attention, and each layer of the cache with its view. It runs for every token."""
        tokens, contexts = x.shape[1], []
        layers: _Reserved = []
        requests: dict[tuple[object, int], _Request | None] = {}
        scratch: dict[kv_cache.Heads, CacheView] = {}
        for attention, arguments in zip(self.attentions, calls, strict=False):
            if (key := (attention.kind, id(arguments))) not in requests:
                requests[key] = attention.request(arguments, x)
            if (request := requests[key]) is None:
                return None
            positions, cache, heads, _ = request
            view: CacheView | None
            if attention.spec.is_cross:
                view = attention.recall(request, arguments)
            elif cache is None:
                view = scratch.get(heads) or CacheView(Storage(heads.empty(tokens), heads.empty(tokens)))
                scratch[heads], view = view, view if request.fits(tokens) else None
            elif type(cache) is paged_cache.Batch:
                view = cache.view(attention.index, heads, attention.key_offset)
            else:
                view = attention.reserve(request, tokens, layers)
            if view is None:
                return None
            contexts.append((view, positions))
        return contexts, layers
