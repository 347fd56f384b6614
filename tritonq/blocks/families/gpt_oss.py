"""gpt-oss."""

from typing import Any

from tritonq.blocks.layouts import (
    Block,
    Branch,
    Mixture,
    SelfAttention,
    layout,
    own_window,
    usual_attention,
)
from tritonq.core.decoder import Router


@layout(Block, "GptOssDecoderLayer", {"0ddba4b7f3cc2d5c": "5.17", "e6949f07ffeef785": "5.27"})
def block(own: Any) -> Block:
    mlp = Branch(own.mlp, own.post_attention_layernorm, call=lambda module, x, _: module(x)[0])
    return Block(Branch(own.self_attn, own.input_layernorm), mlp)


@layout(SelfAttention, "GptOssAttention", {"8913324803377e07": "5.17", "a5727b299510da3c": "5.27"})
def attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=lambda own: own_window(own) | {"s_aux": own.sinks})


@layout(Mixture, "GptOssMLP", {"13035ffc1fd0a360": "5.0, 5.17, 5.27"})
def mixture(own: Any) -> Mixture:
    return Mixture(own.router, own.experts)


@layout(Router, "GptOssTopKRouter", {"d2e1bb51c80faf6e": "5.0, 5.17, 5.27"})
def router(own: Any) -> Router:
    return Router(own.weight, own.top_k, own.bias)
