"""OLMo 2, whose norms come after the attention and the MLP."""

from typing import Any

from tritonq.blocks.layouts import (
    Block,
    Branch,
    SelfAttention,
    layout,
    usual_attention,
)


@layout(Block, "Olmo2DecoderLayer", {"d03818cc92f1af30": "5.17", "5be5f27faeb93b3d": "5.27"})
def block(own: Any) -> Block:
    mixer = Branch(own.self_attn, after=own.post_attention_layernorm)
    return Block(mixer, Branch(own.mlp, after=own.post_feedforward_layernorm))


@layout(SelfAttention, "Olmo2Attention", {"b74c065fdda1efca": "5.17", "d07f7b1d3062a893": "5.27"})
def attention(own: Any) -> SelfAttention:
    return usual_attention(own, norms=(own.q_norm, own.k_norm), norms_each_head=False)
