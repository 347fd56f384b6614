"""Adapt the paged cache of transformers' continuous batching to the view that the attention op reads.

Its engine hands every block the slots to read and to write. These imply its mask, so the op needs none.
"""

from typing import Any

from torch import Tensor

from tritonq.core.attention import CacheView, Pages, Storage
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


class Batch:
    """One step of the engine. Layers with the same kind of attention have one allocator, and share their pages."""

    def __init__(self, cache: Any, arguments: dict[str, Any]) -> None:
        self._cache, self._arguments = cache, arguments
        self._pages: dict[int, Pages | None] = {}

    def view(self, index: int, heads: Heads) -> CacheView | None:
        allocator = self._cache.layer_to_allocator[index]
        if allocator.index not in self._pages:
            self._pages[allocator.index] = self._pages_of(allocator, heads)
        pages = self._pages[allocator.index]
        return None if pages is None else CacheView(_storage(allocator, index), pages=pages)

    def _pages_of(self, allocator: Any, heads: Heads) -> Pages | None:
        arguments, body = self._arguments, fingerprints.method_name(allocator, "update")
        kind = (1, allocator.num_key_value_heads, allocator.head_dim, allocator.cache_dtype)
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


def _storage(allocator: Any, index: int) -> Storage:
    """The `Storage` of a layer, which is cached on the layer's key tensor."""
    keys, values = allocator._kv_token_views[index]
    if (storage := vars(keys).get("tritonq_storage")) is None:
        storage = vars(keys)["tritonq_storage"] = Storage(_by_head(keys[: len(values)]), _by_head(values))
    return storage


def _by_head(entries: Tensor) -> Tensor:
    return entries.detach().transpose(0, 1)[None]
