"""Use transformers' KV caches and attention functions as its own attention modules do, or decode without them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonq.core.config import round_up
from tritonq.integrations import bodies

#: A cache that we append to in place grows by this many tokens at a time.
_GROWTH = 128
_ROOM = "tritonq_room"

#: Arguments that reach the attention function, and that `sdpa_attention_forward` does not read.
_IGNORED = {
    "position_ids",
    "use_cache",
    "cache_position",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
}


def attention_function(module: Any, namespace: str) -> Callable[..., Any]:
    home, name = bodies.namespace(namespace), module.config._attn_implementation
    functions = home.ALL_ATTENTION_FUNCTIONS
    if hasattr(functions, "get_interface"):
        return functions.get_interface(name, home.eager_attention_forward)
    return home.eager_attention_forward if name == "eager" else functions[name]


def update(cache: Any, key: Tensor, value: Tensor, index: int, named: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """The names of a known forward's arguments, in `named`, tell how its version of transformers calls the cache."""
    if "cache" in named:
        return cache.update(key, value, index, kwargs=kwargs)
    if "cache_position" not in named:
        return cache.update(key, value, index)
    rotary = dict(zip(("cos", "sin"), named.get("position_embeddings") or (), strict=False))
    return cache.update(key, value, index, rotary | {"cache_position": named["cache_position"]})


def obstacle(namespace: str | None) -> str | None:
    """Why `decode` can never stand in for this version of transformers. `namespace` has the rotary embedding."""
    caches, sdpa = (sys.modules.get(f"transformers.{name}") for name in ("cache_utils", "integrations.sdpa_attention"))
    functions = {
        "Cache.update": getattr(getattr(caches, "Cache", None), "update", None),
        "DynamicLayer.update": getattr(getattr(caches, "DynamicLayer", None), "update", None),
        "sdpa_attention_forward": getattr(sdpa, "sdpa_attention_forward", None),
    }
    unknown = [name for name, function in functions.items() if bodies.function_name(function) != name]
    unknown += ["apply_rotary_pos_emb"] * (namespace is not None and not _has_usual_rotary(namespace))
    return f"tritonq does not know this version of {unknown[0]}" if unknown else None


def _has_usual_rotary(namespace: str) -> bool:
    home = bodies.namespace(namespace)
    return _is_usual_rotary(home.apply_rotary_pos_emb, home.rotate_half)


@functools.lru_cache(maxsize=256)
def _is_usual_rotary(function: Any, rotate_half: Any) -> bool:
    if isinstance(function, torch.nn.Module):  # the `kernels` package wraps it in one, so that it can be swapped
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return (bodies.function_name(function), bodies.function_name(rotate_half)) == (
        "apply_rotary_pos_emb",
        "rotate_half",
    )


def is_plain_step(
    function: Any, namespace: str | None, qkv: Tensor, rotary: Any, options: dict[str, Any], kwargs: dict[str, Any]
) -> bool:
    """Whether the model would apply the usual rotary embedding, if any, and then plain scaled dot-product attention."""
    if bodies.function_name(function) != "sdpa_attention_forward" or options.get("softcap") is not None:
        return False
    for name, value in kwargs.items():
        if name not in _IGNORED and value is not None and value is not False:
            return False
    if namespace is None:
        return True
    cos, sin = rotary
    fits = cos.dtype == sin.dtype == qkv.dtype and cos.shape == sin.shape and cos.shape[:-1] in ((1, 1), qkv.shape[:2])
    return fits and _has_usual_rotary(namespace)


def decode(
    attend: Callable[..., Tensor],
    cache: Any,
    index: int,
    shape: tuple[int, int, int],
    qkv: Tensor,
    scale: float,
    rotary: Any,
    mask: Any,
) -> Tensor | None:
    """One token for each sequence, by a back end's `attend`. None if the cache or the mask does not allow it.

    transformers' dynamic cache copies itself whole for every token. Here its keys and values become views of a buffer
    with room to spare, which is written only past the end of every view that exists. `shape` is (batch, heads, size).
    """
    if cache is None or bodies.method_name(cache, "update") != "Cache.update" or cache.offloading:
        return None
    if (
        index >= len(cache.layers)
        or bodies.method_name(layer := cache.layers[index], "update") != "DynamicLayer.update"
    ):
        return None
    keys, values, (batch, heads, size) = layer.keys, layer.values, shape
    if not (type(keys) is type(values) is Tensor and keys.dim() == 4 and keys.dtype == values.dtype == qkv.dtype):
        return None
    length = keys.shape[2]
    if not (keys.shape == values.shape == (batch, heads, length, size) and keys.is_cpu):
        return None
    if mask is not None:
        fits = type(mask) is Tensor and mask.shape in ((batch, 1, 1, length + 1), (1, 1, 1, length + 1))
        if not fits or mask.dtype not in (torch.bool, qkv.dtype):
            return None
    room: Any = keys.__dict__.get(_ROOM)  # the buffer, and the length of its longest view
    is_ours = room is not None and values.__dict__.get(_ROOM) is room and room[0].data_ptr() == keys.data_ptr()
    if not (is_ours and room[1] == length < room[0].shape[3]):
        room = [keys.new_zeros((2, batch, heads, round_up(length + 1, _GROWTH), size)), length]
        room[0][0, :, :, :length], room[0][1, :, :, :length] = keys, values
    store, room[1] = room[0], length + 1
    out = attend(qkv, store, length, scale, rotary, mask)
    half, *strides = store.stride()
    layer.keys = keys = store.as_strided((batch, heads, length + 1, size), strides, 0)
    layer.values = values = store.as_strided((batch, heads, length + 1, size), strides, half)
    keys.__dict__[_ROOM] = values.__dict__[_ROOM] = room
    return out
