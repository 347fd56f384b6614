"""Hand attention, or whole halves of blocks, to a back end in one call, where that computes the same."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq import backends
from tritonq.blocks import int8_cache
from tritonq.blocks.layouts import Arguments, SelfAttention
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.core.attention import Attention, CacheView, Positions, Storage
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.decoder import Half
from tritonq.core.spec import Norm
from tritonq.introspect import attention_functions, fingerprints, kv_cache, paged_cache
from tritonq.ops.checks import needs_dispatcher


class _Request(NamedTuple):
    """What one call asks of an attention, in the op's terms."""

    positions: Positions
    cache: Any
    heads: kv_cache.Heads
    mask_width: int


class NativeAttention:
    """How the calls of one attention module map onto the attention op. It does not keep the module alive."""

    def __init__(
        self, module: Any, layout: SelfAttention, sizes: Sequence[int], norms: Sequence[Norm], planner: Planner
    ) -> None:
        signature, options = fingerprints.signature_of(module), layout.options(module)
        home, (query, key, value), size = fingerprints.namespace(signature.namespace), sizes, layout.size
        name = fingerprints.function_name(planner.rely_on(attention_functions.function_of, module.config, home))
        function = attention_functions.FUNCTIONS.get(name)
        rotary = planner.rely_on(attention_functions.rotary_of, home) if layout.has_rotary else None
        if function is None or attention_functions.asks_for_more(options, ("scaling", *function.takes)):
            raise _left_to_pytorch(module, "tritonq does not know its attention function")
        if layout.has_rotary and rotary is None:
            raise _left_to_pytorch(module, "tritonq does not know its rotary embedding")
        if layout.is_decoder and (unknown := kv_cache.unknown_update()) is not None:
            raise _left_to_pytorch(module, f"tritonq does not know this version of {unknown}")
        if module.training and layout.dropout:
            raise _left_to_pytorch(module, "it is in training mode")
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
            sinks=planner.tensor(module, applied.get("s_aux"), (query // size,)),
        )
        if key != value or key % size or query % size or not self.spec.is_sound():
            raise _left_to_pytorch(module, "its heads differ in size")
        self.module, self.index = weakref.ref(module), getattr(module, "layer_idx", 0)
        self.is_eager, self.is_int8 = function.is_eager, int8_cache.is_wanted(module)
        self._signature, self._rotary, self._query_scale = signature, rotary, layout.query_scale
        self._is_causal = not function.is_eager and getattr(module, "is_causal", True)
        settings = (name, rotary, self._query_scale, self._is_causal, key, size, signature.names, id(module.config))
        self.kind = _interned(*settings, self.is_int8)  # attentions of one kind make the same of a call

    def request(self, arguments: Arguments, x: Tensor) -> _Request | None:
        (batch, tokens, _), signature, cos, sin, scale = x.shape, self._signature, None, None, None
        cache, mask = arguments.get(signature.cache), arguments.get("attention_mask")
        if is_paged := cache is not None and not kv_cache.is_plain(cache):
            if self.is_int8 or not paged_cache.is_paged(cache):
                return None
            cache, mask = paged_cache.Batch(cache, arguments), None
        if attention_functions.asks_for_more(arguments, signature.names + (paged_cache.ARGUMENTS if is_paged else ())):
            return None
        if self._rotary is not None:
            if not _are_tables(tables := arguments["position_embeddings"], x):
                return None
            cos, sin = map(self._rotary.table, tables)
        if self._query_scale is not None:
            scale = (
                self._query_scale(self.module(), arguments["position_ids"]).to(x.dtype).float().expand(batch, tokens)
            )
        if mask is not None and not _is_mask(mask, x, (x.dtype,) if self.is_eager else (x.dtype, torch.bool)):
            return None
        asked = None if self.is_eager else arguments.get("is_causal")
        is_causal = is_paged or (mask is None and tokens > 1 and bool(self._is_causal if asked is None else asked))
        heads = kv_cache.Heads(batch, self.spec.kv_heads, self.spec.size, x.dtype, x.device)
        return _Request(Positions(cos, sin, scale, mask, is_causal), cache, heads, 0 if mask is None else mask.shape[3])

    def reserve(self, request: _Request, tokens: int, reserved: list[Any]) -> CacheView | None:
        """Room in its layer of a plain cache. It adds that layer and the view to `reserved`."""
        positions, cache, heads, mask_width = request
        if (layer := kv_cache.layer_of(cache, self.index)) is None:
            return None
        if self.is_int8 and not layer.is_int8:
            int8_cache.prepare(self.module(), cache)
        if (found := layer.reserve(heads, tokens)) is None:
            return None
        view, width = found
        reserved.append((layer, view))
        # Without a mask PyTorch shows every key, or aligns a causal one with the first key and not with the last.
        is_same = view.length == 0 if positions.is_causal else width == (mask_width or view.length + tokens)
        return view if is_same else None


@functools.lru_cache(maxsize=1024)
def _interned(*settings: Any) -> object:
    return object()


def _left_to_pytorch(module: Any, reason: str) -> Exception:
    return NotFusableError(module, f"uses PyTorch's attention, as {reason}")


def _are_tables(tables: Any, x: Tensor) -> bool:
    (cos, sin), (batch, tokens, _) = tables, x.shape
    is_plain = all(type(own) is Tensor and own.dtype in FLOAT_DTYPES and own.device == x.device for own in tables)
    is_alike = is_plain and (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
    return is_alike and cos.shape[:-1] in ((1, tokens), (batch, tokens))


def _is_mask(mask: Any, x: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
    if type(mask) is not Tensor or mask.dtype not in dtypes or mask.device != x.device or mask.dim() != 4:
        return False
    return len(mask) in (1, len(x)) and mask.shape[1:3] in ((1, 1), (1, x.shape[1])) and mask.shape[3] > 0


class Shape(NamedTuple):
    """Of the input that a call takes."""

    features: int
    dtype: torch.dtype
    device: torch.device


class Native:
    """`native(x, calls)` takes the arguments of each attention. It gives None, and does nothing, if they do not fit."""

    def __init__(
        self,
        backend: backends.Backend,
        shape: Shape,
        halves: Sequence[Half],
        attentions: Sequence[NativeAttention] = (),
    ) -> None:
        """Without `halves` it is one attention alone."""
        self.backend, self.shape, self.halves, self.attentions = backend, shape, halves, attentions
        self.most_tokens = backend.attention_tokens if attentions else math.inf
        is_dense = any(half.first is not None and half.router is None for half in halves)
        self.most_rows = backend.stack_rows if is_dense else math.inf
        self._call: Callable[..., Tensor] | None = None

    @staticmethod
    def joined(parts: Sequence["Native | None"]) -> "Native | None":
        """One call for all, if each has one, and no two share a layer of the cache."""
        natives = [part for part in parts if part is not None]
        attentions = [attention for part in natives for attention in part.attentions]
        is_alike = len(natives) == len(parts) and len({part.shape for part in natives}) == 1
        if not is_alike or len({attention.index for attention in attentions}) < len(attentions):
            return None
        return Native(
            natives[0].backend, natives[0].shape, [half for own in natives for half in own.halves], attentions
        )

    def limits(self) -> str:
        """In words, to follow a clause."""
        limits = {"new tokens in a sequence": self.most_tokens, "tokens in all": self.most_rows}
        words = [f"{most} {name}" for name, most in limits.items() if most < math.inf]
        return f", for up to {' and '.join(words)}" * bool(words)

    def __call__(self, x: Any, calls: Sequence[Arguments] = ()) -> Tensor | None:
        if type(x) is not Tensor or x.is_nested or x.dim() != 3 or needs_dispatcher(x, None):
            return None
        batch, tokens, features = x.shape
        is_small = 0 < batch * tokens <= self.most_rows and tokens <= self.most_tokens
        if not is_small or (features, x.dtype, x.device) != self.shape or (found := self._reserve(x, calls)) is None:
            return None
        if self._call is None:
            backend: Any = self.backend
            halves, shape = self.halves, self.shape
            self._call = backend.stack(halves, *shape[:2]) if halves else backend.attention(self.attentions[0].spec)
        out = self._call(x, found[0])
        for layer, view in found[1]:
            layer.commit(view, tokens)
        return out

    def _reserve(self, x: Tensor, calls: Sequence[Arguments]) -> tuple[list[Any], list[Any]] | None:
        """The context of each attention, and each layer of the cache with its view. Decoding waits for this loop."""
        tokens, contexts = x.shape[1], []
        layers: list[tuple[kv_cache.Adapter, CacheView]] = []
        requests: dict[Any, _Request | None] = {}
        scratch: dict[kv_cache.Heads, Any] = {}
        for attention, arguments in zip(self.attentions, calls, strict=False):
            if (key := (attention.kind, id(arguments))) not in requests:
                requests[key] = attention.request(arguments, x)
            if (request := requests[key]) is None:
                return None
            positions, cache, heads, mask_width = request
            view: CacheView | None
            if cache is None:
                view = scratch.get(heads) or CacheView(Storage(heads.empty(tokens), heads.empty(tokens)))
                scratch[heads], view = view, view if mask_width in (0, tokens) else None
            elif type(cache) is paged_cache.Batch:
                view = cache.view(attention.index, heads)
            else:
                view = attention.reserve(request, tokens, layers)
            if view is None:
                return None
            contexts.append((view, positions))
        return contexts, layers
