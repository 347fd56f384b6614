"""Adapt the layers of transformers' KV caches to the view that the attention op reads, as floats or as int8.

A layer gets a subclass of its own class. A call first reserves slots in it, which has no visible effect, then lets the
op write there, and then commits the new tokens.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.core.attention import SCALE_BYTES, CacheView, Storage, decode, encode
from tritonq.core.errors import InputError
from tritonq.introspect import fingerprints

_TENSORS = ("keys", "values")


class Heads(NamedTuple):
    """The shape, dtype and device of the keys and values that a call appends."""

    batch: int
    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device

    def empty(self, slots: int) -> Tensor:
        return torch.empty((self.batch, self.heads, slots, self.size), dtype=self.dtype, device=self.device)

    def as_stored(self, is_int8: bool) -> "Heads":
        return self._replace(size=self.size + SCALE_BYTES, dtype=torch.int8) if is_int8 else self

    def describes(self, *tensors: Tensor) -> bool:
        first, facts = tensors[0], (*self,)  # the compiler of torch 2.11 finds no tuple equal to a NamedTuple
        fit = all(type(x) is Tensor and (*x.shape[:2], *x.shape[3:], x.dtype, x.device) == facts for x in tensors)
        return fit and all(x.shape == first.shape for x in tensors)


def update(cache: Any, key: Tensor, value: Tensor, index: int, named: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """Call `cache.update` as this version of transformers does, which the forward's argument names in `named` tell."""
    if "cache" in named:
        return cache.update(key, value, index, kwargs=kwargs)
    if "cache_position" not in named:
        return cache.update(key, value, index)
    rotary = dict(zip(("cos", "sin"), named.get("position_embeddings") or (), strict=False))
    return cache.update(key, value, index, rotary | {"cache_position": named["cache_position"]})


def is_pair(cache: object) -> bool:
    """Whether it holds a cache for self-attention and one for cross-attention."""
    return isinstance(cache, fingerprints.namespace("transformers.cache_utils").EncoderDecoderCache)


def for_cross_attention(
    pair: Any, index: int, project: Callable[[], Iterable[Tensor]], named: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The keys and values of the encoder's output. `project` makes them, unless the cache has them already."""
    if pair is not None and pair.is_updated.get(index):
        layer = pair.cross_attention_cache.layers[index]
        return layer.keys, layer.values
    keys, values = project()
    if pair is None:
        return keys.contiguous(), values.contiguous()
    keys, values = update(pair.cross_attention_cache, keys, values, index, named, {})
    pair.is_updated[index] = True
    return keys, values


def is_plain(cache: Any) -> bool:
    """Whether the cache only passes new keys and values on to one of its layers."""
    return fingerprints.method_name(cache, "update") == "Cache.update" and not cache.offloading


def is_static(cache: Any) -> bool:
    return cache is not None and is_plain(cache) and cache.is_compileable


@fingerprints.constant_when_traced
def unknown_update() -> str | None:
    """The name of an `update` method of transformers' default cache that tritonq does not know, if there is one."""
    caches = fingerprints.namespace("transformers.cache_utils")
    names = (f"{kind}.update" for kind in ("Cache", "DynamicLayer", "DynamicSlidingWindowLayer"))
    return next((name for name in names if fingerprints.function_name(operator.attrgetter(name)(caches)) != name), None)


def layer_of(cache: Any, index: int) -> "Adapter | None":
    """The adapted layer `index` of a plain cache, or None if its kind is unknown."""
    layers = cache.layers
    while len(layers) <= index and cache.layer_class_to_replicate is not None:
        layers.append(cache.layer_class_to_replicate())
    layer = layers[index]
    if (adapter := _ADAPTERS.get(fingerprints.method_name(layer, "update"))) is None:
        return None
    if fingerprints.BASE not in vars(type(layer)):
        layer.__class__ = _adapted(adapter, fingerprints.original_class(layer))
    return layer


def static_view(cache: Any, index: int, heads: Heads, is_int8: bool) -> CacheView | None:
    """The view of layer `index` of a plain cache, if it is static and in use. A compiler can trace this."""
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if fingerprints.method_name(layer, "update") != "StaticLayer.update" or not layer.is_initialized:
        return None
    keys, values, length = layer.keys, layer.values, layer.cumulative_length
    fits = getattr(layer, "is_int8", False) == is_int8 and heads.as_stored(is_int8).describes(keys, values)
    return CacheView(Storage(keys, values, getattr(layer, "key_offset", None)), 0, length) if fits else None


def layer_for_int8(cache: Any, index: int) -> "Adapter":
    cache = getattr(cache, "self_attention_cache", cache)
    is_layered = fingerprints.method_name(cache, "update") == "Cache.update"
    if (layer := layer_of(cache, index) if is_layered else None) is None:
        kind = type(cache.layers[index] if is_layered else cache).__name__
        raise InputError(f"kv_cache='int8' works with transformers' dynamic and static caches, but not with {kind}")
    return layer


class Adapter(abc.ABC):
    """A mixin for a class of transformers' cache layers. An int8 layer's tensors hold what `encode` returns."""

    _layer_type = None  # or transformers would register the subclass in the place of its own
    is_int8 = False
    key_offset: Tensor | None = None
    keys: Any
    values: Any
    is_initialized: bool
    is_sliding: bool

    @abc.abstractmethod
    def reserve(self, heads: Heads, tokens: int) -> tuple[CacheView, int] | None:
        """A view with space for `tokens`, and how many keys `update` would return. None if `heads` do not fit."""

    @abc.abstractmethod
    def commit(self, view: CacheView, tokens: int) -> None:
        """Add the `tokens` that the op has written to the layer's length."""

    def make_int8(self, key_offset: Tensor | None) -> None:
        if self.is_initialized and self.keys.dim() != 4:  # it has only been told its dtype
            self.is_initialized = False
        if self.is_initialized and self.keys.is_floating_point():
            self.keys, self.values = encode(self.keys, key_offset), encode(self.values)
        self.is_int8, self.key_offset = True, key_offset

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        base: Any = super(Adapter, self)  # noqa: UP008 (the compiler of torch 2.11 needs the arguments)
        if not self.is_int8:
            return base.update(key_states, value_states, *args, **kwargs)
        old = int(base.get_seq_length()) if key_states.requires_grad or value_states.requires_grad else None
        keys, values = base.update(encode(key_states, self.key_offset), encode(value_states), *args, **kwargs)
        keys, values = decode(keys, self.key_offset).to(key_states.dtype), decode(values).to(value_states.dtype)
        if old is not None:  # for gradients, rounding counts as the identity
            new = slice(start := min(old, keys.shape[2] - key_states.shape[2]), start + key_states.shape[2])
            keys[:, :, new] += key_states - key_states.detach()
            values[:, :, new] += value_states - value_states.detach()
        return keys, values

    def _entries(self, heads: Heads) -> Heads | None:
        """The description of the layer's tensors, or None if they cannot store `heads`."""
        entries = heads.as_stored(self.is_int8)
        if not self.is_initialized or (self.keys.dim() == 1 and self.keys.dtype == entries.dtype):
            super().update(entries.empty(0), entries.empty(0))  # type: ignore[misc]
        return entries if entries.describes(self.keys, self.values) else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        tensors = {name: getattr(self, name) for name in _TENSORS}
        state = {name: value for name, value in vars(self).items() if name != "_buffer"} | tensors
        return blank_layer, (getattr(self, fingerprints.BASE),), state


def blank_layer(base: Any) -> Any:
    """The empty object that a copied or pickled layer is loaded into."""
    adapter = _ADAPTERS.get(fingerprints.function_name(base.update))
    return object.__new__(base if adapter is None else _adapted(adapter, base))


@functools.cache
def _adapted(adapter: type[Adapter], base: Any) -> Any:
    return type(base)(base.__name__, (adapter, base), {fingerprints.BASE: base, "__module__": base.__module__})


@dataclasses.dataclass(slots=True)
class _Buffer:
    """Keys and values with spare capacity. The layer's tokens are in the slots from `start` up to `end`."""

    heads: Heads
    storage: Storage
    capacity: int
    start: int
    end: int

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.storage.keys, self.storage.values

    def span_of(self, *tensors: Tensor) -> tuple[int, int] | None:
        """The start and end of the slots that these keys and values are views of, or None if they are not."""
        start = tensors[0].storage_offset() // self.storage.keys.shape[3]
        end = start + tensors[0].shape[2]
        pairs = zip(tensors, self.tensors, strict=True)
        return (start, end) if all(view.is_set_to(whole[:, :, start:end]) for view, whole in pairs) else None

    def has_views(self) -> bool:
        """Whether a view of the memory is alive. Without one it has two users: our tensor, and the storage object."""
        storages = [tensor.untyped_storage() for tensor in self.tensors]
        return any(torch._C._storage_Use_Count(storage._cdata) > 2 for storage in storages)


class _Dynamic(Adapter):
    """transformers' dynamic layer copies itself for every token. This one appends in place, where no view can see it.

    `keys` and `values` are made as views of the buffer when they are first read. From then on they define the contents.
    """

    _buffer: _Buffer | None = None

    def reserve(self, heads: Heads, tokens: int) -> tuple[CacheView, int] | None:
        buffer = self._buffer
        if buffer is None or "keys" in self.__dict__ or buffer.heads != heads or buffer.end + tokens > buffer.capacity:
            buffer = self._prepare_buffer(heads, tokens)
        if buffer is None:
            return None
        return CacheView(buffer.storage, buffer.start, buffer.end - buffer.start), buffer.end - buffer.start + tokens

    def commit(self, view: CacheView, tokens: int) -> None:
        self._buffer.end += tokens  # type: ignore[union-attr]

    def get_seq_length(self) -> int:
        if self._buffer is None or "keys" in self.__dict__ or self.is_sliding:
            return super().get_seq_length()  # type: ignore[misc]
        return self._buffer.end - self._buffer.start

    def _prepare_buffer(self, heads: Heads, tokens: int) -> _Buffer | None:
        if (entries := self._entries(heads)) is None:
            return None
        buffer, old = self._buffer, [vars(self).pop(name) for name in _TENSORS]
        if buffer is not None and (span := buffer.span_of(*old)) is not None:
            is_cropped, (buffer.start, buffer.end), old = span[1] < buffer.end, span, []
            fits = buffer.heads == heads and buffer.end + tokens <= buffer.capacity
            if fits and not (is_cropped and buffer.has_views()):
                return buffer
            old = [whole[:, :, buffer.start : buffer.end] for whole in buffer.tensors]
        length = old[0].shape[2]
        capacity = length + tokens + max(length // 8, 32)
        storage = Storage(entries.empty(capacity), entries.empty(capacity), self.key_offset)
        for whole, past in zip((storage.keys, storage.values), old, strict=True):
            whole[:, :, :length], whole[:, :, length + tokens :] = past, 0
        self._buffer = _Buffer(heads, storage, capacity, 0, length)
        return self._buffer

    def _expose_views(self, buffer: _Buffer) -> None:
        if "keys" not in vars(self):
            views = (whole[:, :, buffer.start : buffer.end] for whole in buffer.tensors)
            vars(self).update(zip(_TENSORS, views, strict=True))

    def __getattr__(self, name: str) -> Any:
        if name not in _TENSORS or self._buffer is None:
            raise AttributeError(name)
        self._expose_views(self._buffer)
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TENSORS and (buffer := self._buffer) is not None:
            self._expose_views(buffer)
            if torch.compiler.is_compiling() or not _is_within(value, getattr(buffer.storage, name)):
                self._buffer = None
        super().__setattr__(name, value)


def _is_within(view: object, whole: Tensor) -> bool:
    return type(view) is Tensor and view.untyped_storage() is whole.untyped_storage()


class _Sliding(_Dynamic):
    """It keeps one token less than its window, unless it has been told to record the past."""

    sliding_window: int

    def reserve(self, heads: Heads, tokens: int) -> tuple[CacheView, int] | None:
        if self.sliding_window < 2 or (reserved := super().reserve(heads, tokens)) is None:
            return None
        (storage, start, _, _), length = reserved[0], reserved[1] - tokens
        unseen = length - self.sliding_window + 1
        return reserved if unseen <= 0 else (CacheView(storage, start + unseen, length - unseen), reserved[1] - unseen)

    def commit(self, view: CacheView, tokens: int) -> None:
        attributes = self.__dict__
        buffer = attributes["_buffer"]
        buffer.end += tokens
        attributes["cumulative_length"] += tokens
        if not attributes.get("record_past"):
            buffer.start = max(buffer.start, buffer.end - self.sliding_window + 1)


class _Static(Adapter):
    """Its length is a tensor, which the op reads and advances. So nothing waits for a GPU, and graphs stay valid."""

    cumulative_length: Tensor

    def reserve(self, heads: Heads, tokens: int) -> tuple[CacheView, int] | None:
        if self._entries(heads) is None or not (self.keys.is_contiguous() and self.values.is_contiguous()):
            return None
        return self._view(tokens)

    def _view(self, tokens: int) -> tuple[CacheView, int] | None:
        slots, length = self.keys.shape[2], self.cumulative_length
        if type(length) is not Tensor or (length.is_cpu and int(length) + tokens > slots):  # on a GPU, the op checks
            return None
        return CacheView(Storage(self.keys, self.values, self.key_offset), 0, length), slots

    def commit(self, view: CacheView, tokens: int) -> None:
        pass


class _StaticSliding(_Static):
    """Once it is full, the op works on a longer copy, of which the end is kept."""

    cumulative_length_int: int

    def _view(self, tokens: int) -> tuple[CacheView, int] | None:
        if (length := self.cumulative_length_int) + tokens <= (slots := self.keys.shape[2]):
            return super()._view(tokens)
        old = [tensor[:, :, 1:] if length >= slots else tensor[:, :, :length] for tensor in (self.keys, self.values)]
        keys, values = (F.pad(tensor, (0, 0, 0, tokens)) for tensor in old)
        return CacheView(Storage(keys, values, self.key_offset), 0, old[0].shape[2]), keys.shape[2]

    def commit(self, view: CacheView, tokens: int) -> None:
        self.cumulative_length_int += tokens
        if view.storage.keys is not self.keys:
            self.keys.copy_(view.storage.keys[:, :, -self.keys.shape[2] :])
            self.values.copy_(view.storage.values[:, :, -self.keys.shape[2] :])


_ADAPTERS: dict[str, type[Adapter]] = {
    "DynamicLayer.update": _Dynamic,
    "DynamicSlidingWindowLayer.update": _Sliding,
    "StaticLayer.update": _Static,
    "StaticSlidingWindowLayer.update": _StaticSliding,
}
