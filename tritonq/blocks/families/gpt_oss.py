"""gpt-oss."""

from typing import Any

from tritonq.blocks.layouts import Block, Branch, Mixture, SelfAttention, layout, module_window, usual_attention
from tritonq.core.decoder import Router


@layout(Block, "GptOssDecoderLayer", {"0ddba4b7f3cc2d5c": "5.17", "e6949f07ffeef785": "5.27"})
def block(module: Any) -> Block:
    mlp = Branch(module.mlp, module.post_attention_layernorm, call=lambda moe, x, _: moe(x)[0])
    return Block(Branch(module.self_attn, module.input_layernorm), mlp)


@layout(SelfAttention, "GptOssAttention", {"8913324803377e07": "5.17", "a5727b299510da3c": "5.27"})
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=lambda attn: module_window(attn) | {"s_aux": attn.sinks})


@layout(Mixture, "GptOssMLP", {"13035ffc1fd0a360": "5.0, 5.17, 5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.router, module.experts)


@layout(Router, "GptOssTopKRouter", {"d2e1bb51c80faf6e": "5.0, 5.17, 5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k, module.bias)
