"""Llama, whose bodies many other families share."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, Mlp, SelfAttention, layout, usual_attention


@layout(
    Block,
    "LlamaDecoderLayer MistralDecoderLayer Ministral3DecoderLayer MixtralDecoderLayer Qwen2DecoderLayer "
    "Qwen3DecoderLayer Qwen2MoeDecoderLayer Qwen3MoeDecoderLayer Qwen3VLTextDecoderLayer GemmaDecoderLayer "
    "SmolLM3DecoderLayer DeepseekV3DecoderLayer",
    {
        "8c0baf87f5a582c0": "5.0",
        "507b692779283166": "5.17",
        "c752f47e5da41d16": "5.27",
        "26feba310fab6d3f": "5.0",
        "cba035b6e3b74ff8": "5.17",
        "a2b16a09b286d2fc": "5.27",
        "6150c2f512a8a854": "5.17",
        "7dde528c7afa9ad4": "5.27",
    },
)
def block(module: Any) -> Block:
    return Block(Branch(module.self_attn, module.input_layernorm), Branch(module.mlp, module.post_attention_layernorm))


@layout(
    SelfAttention,
    "LlamaAttention GemmaAttention GraniteAttention GraniteMoeAttention Glm4Attention Qwen2MoeAttention",
    {"af369b5691beb97b": "5.0", "f09c6a24c1a3b6f1": "5.17", "63df04403fde754a": "5.27"},
)
def attention(module: Any) -> SelfAttention:
    return usual_attention(module)


@layout(Mlp, "LlamaMLP", {"64365746d741e8a4": "5.0, 5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return Mlp((module.gate_proj, module.up_proj), module.act_fn, module.down_proj)
