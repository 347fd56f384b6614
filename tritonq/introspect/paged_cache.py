"""Adapt the paged cache of transformers' continuous batching to the view that the attention op reads.

Its engine hands every block the slots to read and to write. These imply its mask, so the op needs none.
"""

from typing import Any

import torch
from torch import Tensor

from tritonq.core.attention import SCALE_BYTES, CacheView, Pages, Storage
from tritonq.introspect import fingerprints
from tritonq.introspect.kv_cache import Heads

#: What the engine adds to the arguments of a block.
ARGUMENTS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "read_index", "write_index"),
    *("logits_indices", "logits_processor_args"),
)

_FULL, _SLIDING = "FullAttentionCacheAllocator.update", "SlidingAttentionCacheAllocator.update"


def is_paged(cache: object) -> bool:
    return fingerprints.method_name(cache, "update") == "PagedAttentionCache.update"


def longest(arguments: dict[str, Any], tokens: int) -> int:
    """The most new tokens in one sequence, in a call of a block whose input has `tokens` in a row."""
    most = arguments.get("max_length_q")
    return most if type(most) is int else tokens


def is_from_engine(cache: object) -> bool:
    """Whether it is the paged cache, or the stand-in with which the engine learns the shape of its entries."""
    return is_paged(cache) or type(cache).__name__ == "HookedDummyCache"


class Batch:
    """One step of the engine. Layers with the same kind of attention have one allocator, and share their pages."""

    def __init__(self, cache: Any, arguments: dict[str, Any], is_int8: bool = False) -> None:
        """The cache has the model's dtype. With `is_int8`, its floats hold the bytes of int8 entries."""
        self._cache, self._arguments, self._is_int8 = cache, arguments, is_int8
        self._pages: dict[int, Pages | None] = {}

    def view(self, index: int, heads: Heads, key_offset: Tensor | None = None) -> CacheView | None:
        allocator = self._cache.layer_to_allocator[index]
        if allocator.index not in self._pages:
            self._pages[allocator.index] = self._pages_of(allocator, heads)
        pages = self._pages[allocator.index]
        return None if pages is None else CacheView(_storage(allocator, index, self._is_int8, key_offset), pages=pages)

    def _pages_of(self, allocator: Any, heads: Heads) -> Pages | None:
        arguments, body = self._arguments, fingerprints.method_name(allocator, "update")
        size = allocator.head_dim * heads.dtype.itemsize - SCALE_BYTES if self._is_int8 else allocator.head_dim
        kind = (1, allocator.num_key_value_heads, size, allocator.cache_dtype)
        if body not in (_FULL, _SLIDING) or heads != (*kind, allocator.cache_tensor.device):
            return None
        query_starts, key_starts = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"][allocator.layer_type]
        read, written = arguments["read_index"][allocator.index], arguments["write_index"][allocator.index]
        if query_starts.is_cpu and int(query_starts[-1]) != len(written):  # only a GPU's kernel takes a padded batch
            return None
        if body == _SLIDING and arguments["max_length_k"][allocator.layer_type] > allocator.sliding_window:
            return None  # its slots are a ring, in which new tokens would overwrite those that they have to see
        if body == _SLIDING and len(read):
            read = read.masked_scatter(read == allocator.sentinel_index, written)
        return Pages(query_starts.long(), key_starts.long(), read if len(read) else written, longest(arguments, 0))


def _storage(allocator: Any, index: int, is_int8: bool, key_offset: Tensor | None) -> Storage:
    """The `Storage` of a layer, which is cached on the layer's key tensor."""
    keys, values = allocator._kv_token_views[index]
    if (storage := vars(keys).get("tritonq_storage")) is None:
        dtype = torch.int8 if is_int8 else keys.dtype
        storage = Storage(_by_head(keys[: len(values)].view(dtype)), _by_head(values.view(dtype)), key_offset)
        vars(keys)["tritonq_storage"] = storage
    return storage


def _by_head(entries: Tensor) -> Tensor:
    return entries.detach().transpose(0, 1)[None]
