"""Qwen2, Qwen3, the text model of Qwen3-VL, and their mixtures of experts."""

from typing import Any

from tritonq.blocks.layouts import (
    Mixture,
    SelfAttention,
    layout,
    own_window,
    usual_attention,
)
from tritonq.core.decoder import Router


@layout(
    SelfAttention, "Qwen2Attention", {"dce3ac136dcccf24": "5.0", "cb358e5b6f69d340": "5.17", "5d70f3a5ebd49613": "5.27"}
)
def attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=own_window)


@layout(
    SelfAttention,
    "Qwen3Attention Qwen3MoeAttention",
    {"f7e2b06b194695ce": "5.0", "b16d61cab6a12df2": "5.17", "7d3435f625269449": "5.27"},
)
def normed_attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=own_window, norms=(own.q_norm, own.k_norm))


@layout(SelfAttention, "Qwen3VLTextAttention", {"dead0842ca9db84b": "5.17", "25c284ab82333022": "5.27"})
def vision_text_attention(own: Any) -> SelfAttention:
    return usual_attention(own, norms=(own.q_norm, own.k_norm))


@layout(Mixture, "Qwen3MoeSparseMoeBlock", {"ac7f7fc876f774eb": "5.0, 5.17, 5.27"})
def mixture(own: Any) -> Mixture:
    return Mixture(own.gate, own.experts)


@layout(
    Mixture,
    "Qwen2MoeSparseMoeBlock Qwen3NextSparseMoeBlock Qwen3_5MoeSparseMoeBlock",
    {"243bbbf315a788b4": "5.17, 5.27"},
)
def mixture_with_shared_expert(own: Any) -> Mixture:
    return Mixture(own.gate, own.experts, own.shared_expert, own.shared_expert_gate)


@layout(Router, "Qwen3MoeTopKRouter Qwen2MoeTopKRouter Qwen3NextTopKRouter", {"a26460919a0cd857": "5.17, 5.27"})
def router(own: Any) -> Router:
    return Router(own.weight, own.top_k, normalizes=bool(own.norm_topk_prob))
