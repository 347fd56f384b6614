"""Granite and Granite MoE, which scale what they add to the residual."""

from typing import Any

from tritonq.blocks.layouts import (
    Block,
    Branch,
    Mixture,
    layout,
)
from tritonq.core.decoder import Router


@layout(Block, "GraniteDecoderLayer", {"ef29d32501b759c4": "5.17", "efc6bfb27df7ae1b": "5.27"})
def block(own: Any) -> Block:
    return _block(own, own.mlp)


@layout(Block, "GraniteMoeDecoderLayer", {"c3f10437d9f3d358": "5.17", "2143770d186d76c3": "5.27"})
def block_with_experts(own: Any) -> Block:
    return _block(own, own.block_sparse_moe)


def _block(own: Any, mlp: Any) -> Block:
    mixer = Branch(own.self_attn, own.input_layernorm)
    return Block(mixer, Branch(mlp, own.post_attention_layernorm), own.residual_multiplier)


@layout(Mixture, "GraniteMoeMoE", {"0e2f883773f52d90": "5.17", "2a932329e3b56a0c": "5.27"})
def mixture(own: Any) -> Mixture:
    return Mixture(own.router, own.experts)


@layout(Router, "GraniteMoeTopKRouter", {"eeef751922288392": "5.17", "9e9f4780440e88b8": "5.27"})
def router(own: Any) -> Router:
    return Router(own.weight, own.top_k)
