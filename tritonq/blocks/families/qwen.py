"""Qwen2, Qwen3, the text model of Qwen3-VL, and their mixtures of experts."""

from typing import Any

from tritonq.blocks.layouts import Mixture, SelfAttention, layout, module_window, usual_attention
from tritonq.core.decoder import Router


@layout(
    SelfAttention, "Qwen2Attention", {"dce3ac136dcccf24": "5.0", "cb358e5b6f69d340": "5.17", "5d70f3a5ebd49613": "5.27"}
)
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=module_window)


@layout(
    SelfAttention,
    "Qwen3Attention Qwen3MoeAttention",
    {"f7e2b06b194695ce": "5.0", "b16d61cab6a12df2": "5.17", "7d3435f625269449": "5.27"},
)
def normed_attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=module_window, norms=(module.q_norm, module.k_norm))


@layout(SelfAttention, "Qwen3VLTextAttention", {"dead0842ca9db84b": "5.17", "25c284ab82333022": "5.27"})
def vision_text_attention(module: Any) -> SelfAttention:
    return usual_attention(module, norms=(module.q_norm, module.k_norm))


@layout(Mixture, "Qwen3MoeSparseMoeBlock", {"ac7f7fc876f774eb": "5.0, 5.17, 5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.gate, module.experts)


@layout(
    Mixture,
    "Qwen2MoeSparseMoeBlock Qwen3NextSparseMoeBlock Qwen3_5MoeSparseMoeBlock",
    {"243bbbf315a788b4": "5.17, 5.27"},
)
def mixture_with_shared_expert(module: Any) -> Mixture:
    return Mixture(module.gate, module.experts, module.shared_expert, module.shared_expert_gate)


@layout(Router, "Qwen3MoeTopKRouter Qwen2MoeTopKRouter Qwen3NextTopKRouter", {"a26460919a0cd857": "5.17, 5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k, normalizes=bool(module.norm_topk_prob))
