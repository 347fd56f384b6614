"""Tell what diffusers' attention processors compute, and keep its caches working on fused blocks."""

import copy
import importlib
from typing import Any

from tritonq.introspect import fingerprints

#: The functions that each known processor calls, with the names of their known bodies.
_HELPERS = {
    "FluxAttnProcessor": {
        "_get_qkv_projections": "flux._get_qkv_projections",
        "_get_projections": "flux._get_projections",
        "_get_fused_projections": "flux._get_fused_projections",
        "apply_rotary_emb": "diffusers.apply_rotary_emb",
        "dispatch_attention_fn": "dispatch_attention_fn",
    },
    "WanAttnProcessor": {
        "_get_qkv_projections": "wan._get_qkv_projections",
        "_get_added_kv_projections": "wan._get_added_kv_projections",
        "dispatch_attention_fn": "dispatch_attention_fn",
    },
}


def processor_obstacle(processor: Any, known: str) -> str | None:
    """Why the processor is not the `known` one on PyTorch's attention, if it is not."""
    if not _is_known(type(processor), known):
        return "has an attention processor that tritonq does not know"
    if processor._parallel_config is not None:
        return "runs with context parallelism"
    if (processor._attention_backend or _active_backend()) != "native":
        return "uses another attention back end than diffusers' native one"
    return None


@fingerprints.constant_when_traced
def _is_known(kind: type, known: str) -> bool:
    if fingerprints.function_name(kind.__call__) != known:
        return False
    names = kind.__call__.__globals__
    return all(fingerprints.function_name(names.get(name)) == body for name, body in _HELPERS[known].items())


@fingerprints.constant_when_traced
def _active_backend() -> str:
    dispatch = fingerprints.namespace("diffusers.models.attention_dispatch")
    return dispatch._AttentionBackendRegistry.get_active_backend()[0]


def register_subclass(subclass: type, base: type) -> None:
    """diffusers' caches look a block up by its exact class. Give `subclass` the entry of `base`, if that has one."""
    if base.__module__.startswith("diffusers."):
        registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
        try:
            entry = registry.get(base)
        except ValueError:
            return
        registry.register(subclass, copy.copy(entry))
