"""OLMo 2, whose norms come after the attention and the MLP."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, SelfAttention, layout, usual_attention


@layout(Block, "Olmo2DecoderLayer", {"d03818cc92f1af30": "5.17", "5be5f27faeb93b3d": "5.27"})
def block(module: Any) -> Block:
    mixer = Branch(module.self_attn, after=module.post_attention_layernorm)
    return Block(mixer, Branch(module.mlp, after=module.post_feedforward_layernorm))


@layout(SelfAttention, "Olmo2Attention", {"b74c065fdda1efca": "5.17", "d07f7b1d3062a893": "5.27"})
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, norms=(module.q_norm, module.k_norm), norms_each_head=False)
