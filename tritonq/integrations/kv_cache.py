"""Use transformers' KV caches as its own attention modules do, or append to its dynamic cache in place."""

from typing import Any

import torch
from torch import Tensor

from tritonq.integrations import bodies

_ROOM = "tritonq_room"


def update(cache: Any, key: Tensor, value: Tensor, index: int, named: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The names of a known forward's arguments, in `named`, tell how its version of transformers calls the cache."""
    if "cache" in named:
        return cache.update(key, value, index, kwargs=kwargs)
    if "cache_position" not in named:
        return cache.update(key, value, index)
    rotary = dict(zip(("cos", "sin"), named.get("position_embeddings") or (), strict=False))
    return cache.update(key, value, index, rotary | {"cache_position": named["cache_position"]})


def dynamic_layer(cache: Any, index: int, like: Tensor, heads: int, size: int) -> Any:
    """That layer of the cache, if an update only appends keys and values of this kind to it. Otherwise None."""
    if not _has_update(cache, "Cache.update") or cache.offloading:
        return None
    layers = cache.layers
    if index < len(layers) and not _has_update(layers[index], "DynamicLayer.update"):
        return None
    if index >= len(layers) or not layers[index].is_initialized:
        if index >= len(layers) and getattr(cache.layer_class_to_replicate, "__name__", "") != "DynamicLayer":
            return None
        nothing = like.new_empty((len(like), heads, 0, size))
        cache.update(nothing, nothing, index)
    layer = layers[index]
    keys, values = layer.keys, layer.values
    if not (type(keys) is type(values) is Tensor and keys.dtype == values.dtype == like.dtype and keys.is_cpu):
        return None
    shape = keys.shape
    return layer if len(shape) == 4 and shape == values.shape == (like.shape[0], heads, shape[2], size) else None


def _has_update(owner: Any, body: str) -> bool:
    return bodies.function_name(getattr(owner.update, "__func__", None)) == body


def extend(layer: Any, tokens: int) -> Tensor:
    """Lengthen a `dynamic_layer` by tokens that are yet to be written. Returns [2, batch, heads, room, size].

    transformers' dynamic cache copies itself whole for every token. Here its keys and values become views of a buffer
    with room to spare, which is written only past the end of every view that exists.
    """
    keys, values = layer.keys, layer.values
    batch, heads, length, size = keys.shape
    room: Any = keys.__dict__.get(_ROOM)  # the buffer, the length of its longest view, and the most that can be
    is_ours = room is not None and values.__dict__.get(_ROOM) is room and room[0].data_ptr() == keys.data_ptr()
    if not (is_ours and room[1] == length and length + tokens <= room[2]):
        most = length + tokens + max(length // 8, 32)
        room = [torch.zeros((2, batch, heads, most, size), dtype=keys.dtype, device=keys.device), length, most]
        if length:
            room[0][0, :, :, :length], room[0][1, :, :, :length] = keys, values
    store, room[1] = room[0], length + tokens
    half, *strides = store.stride()
    layer.keys = keys = store.as_strided((batch, heads, length + tokens, size), strides, 0)
    layer.values = values = store.as_strided((batch, heads, length + tokens, size), strides, half)
    keys.__dict__[_ROOM] = values.__dict__[_ROOM] = room
    return store
