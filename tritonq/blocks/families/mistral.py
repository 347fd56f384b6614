"""Mistral, Mistral 3 and Mixtral."""

from typing import Any

from torch import Tensor

from tritonq.blocks.layouts import Mixture, SelfAttention, config_window, layout, usual_attention
from tritonq.core.decoder import Router
from tritonq.introspect import fingerprints


@layout(
    SelfAttention,
    "MistralAttention MixtralAttention",
    {"d108960b049ab721": "5.0", "1af58e30b708079e": "5.17", "bb6d3905431c2702": "5.27"},
)
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=config_window)


@layout(SelfAttention, "Ministral3Attention", {"cd105971ff90bb4b": "5.17", "6f0cd4ff541c03fe": "5.27"})
def scaled_attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=config_window, query_scale=_query_scale)


def _query_scale(module: Any, position_ids: Tensor) -> Tensor:
    modeling_module = fingerprints.namespace(fingerprints.signature_of(module).namespace)
    rope = module.config.rope_parameters
    settings = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    return modeling_module.get_llama_4_attn_scale(position_ids, *settings)[:, 0, :, 0]


@layout(Mixture, "MixtralSparseMoeBlock", {"f84802a68762947b": "5.0, 5.17, 5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.gate, module.experts, is_random=module.training and module.jitter_noise > 0)


@layout(Router, "MixtralTopKRouter", {"7d09b2a64f28a3a5": "5.17, 5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k)
