"""Gemma 2 and 3. The first Gemma has Llama's bodies."""

from typing import Any

from tritonq.blocks.layouts import (
    Block,
    Branch,
    SelfAttention,
    layout,
    own_window,
    usual_attention,
)


@layout(
    Block,
    "Gemma2DecoderLayer Gemma3DecoderLayer",
    {"eb8a824942be735a": "5.0", "9af548ddc5fb6273": "5.17", "c16cf6e7f7ddd44b": "5.27"},
)
def block(own: Any) -> Block:
    return Block(
        Branch(own.self_attn, own.input_layernorm, own.post_attention_layernorm),
        Branch(own.mlp, own.pre_feedforward_layernorm, own.post_feedforward_layernorm),
    )


@layout(
    SelfAttention,
    "Gemma2Attention",
    {"89232d651a78e701": "5.0", "ae0ea4cf5f01fc27": "5.17", "3e79e93291f9b813": "5.27"},
)
def capped_attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=lambda own: own_window(own) | {"softcap": own.attn_logit_softcapping})


@layout(
    SelfAttention,
    "Gemma3Attention",
    {"9d55ba4e6ed0fccb": "5.0", "b94ba65fa1f9d883": "5.17", "8d123df7fbca6d27": "5.27"},
)
def normed_attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=own_window, norms=(own.q_norm, own.k_norm))
