"""GLM-4. It has Llama's attention, with a rotary embedding that turns pairs, and Phi-3's MLP."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, layout


@layout(Block, "Glm4DecoderLayer", {"fe7e3a31fab87135": "5.17", "3e5b21f82fbce6cb": "5.27"})
def block(module: Any) -> Block:
    return Block(
        Branch(module.self_attn, module.input_layernorm, module.post_self_attn_layernorm),
        Branch(module.mlp, module.post_attention_layernorm, module.post_mlp_layernorm),
    )
