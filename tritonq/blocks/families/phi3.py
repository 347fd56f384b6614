"""Phi-3, which has one layer for the queries, keys and values, and one for gate and up."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, Mlp, SelfAttention, config_window, layout, usual_attention


@layout(Block, "Phi3DecoderLayer", {"ef1b27278be4c188": "5.0", "0d5137b521df5ccf": "5.17", "1750dfc5c80bfc55": "5.27"})
def block(module: Any) -> Block:
    return Block(
        Branch(module.self_attn, module.input_layernorm, dropout=module.resid_attn_dropout),
        Branch(module.mlp, module.post_attention_layernorm, dropout=module.resid_mlp_dropout),
    )


@layout(
    SelfAttention, "Phi3Attention", {"c99970d26fc48f40": "5.0", "da799002cc8c9bba": "5.17", "29bc83154f606abf": "5.27"}
)
def attention(module: Any) -> SelfAttention:
    queries = module.config.num_attention_heads * module.head_dim
    return usual_attention(module, inputs=(module.qkv_proj,), queries=queries, options=config_window)


@layout(Mlp, "Phi3MLP Glm4MLP", {"a5efa3bc346f1743": "5.0, 5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return Mlp((module.gate_up_proj,), module.activation_fn, module.down_proj)
