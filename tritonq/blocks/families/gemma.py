"""Gemma 2 and 3. The first Gemma has Llama's bodies."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, SelfAttention, layout, module_window, usual_attention


@layout(
    Block,
    "Gemma2DecoderLayer Gemma3DecoderLayer",
    {"eb8a824942be735a": "5.0", "9af548ddc5fb6273": "5.17", "c16cf6e7f7ddd44b": "5.27"},
)
def block(module: Any) -> Block:
    return Block(
        Branch(module.self_attn, module.input_layernorm, module.post_attention_layernorm),
        Branch(module.mlp, module.pre_feedforward_layernorm, module.post_feedforward_layernorm),
    )


@layout(
    SelfAttention,
    "Gemma2Attention",
    {"89232d651a78e701": "5.0", "ae0ea4cf5f01fc27": "5.17", "3e79e93291f9b813": "5.27"},
)
def capped_attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=lambda attn: module_window(attn) | {"softcap": attn.attn_logit_softcapping})


@layout(
    SelfAttention,
    "Gemma3Attention",
    {"9d55ba4e6ed0fccb": "5.0", "b94ba65fa1f9d883": "5.17", "8d123df7fbca6d27": "5.27"},
)
def normed_attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=module_window, norms=(module.q_norm, module.k_norm))
