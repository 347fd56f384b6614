"""Granite and Granite MoE, which scale what they add to the residual."""

from typing import Any

from torch import nn

from tritonq.blocks.layouts import Block, Branch, Mixture, layout
from tritonq.core.decoder import Router


@layout(Block, "GraniteDecoderLayer", {"ef29d32501b759c4": "5.17", "efc6bfb27df7ae1b": "5.27"})
def block(module: Any) -> Block:
    return _block(module, module.mlp)


@layout(Block, "GraniteMoeDecoderLayer", {"c3f10437d9f3d358": "5.17", "2143770d186d76c3": "5.27"})
def block_with_experts(module: Any) -> Block:
    return _block(module, module.block_sparse_moe)


def _block(module: Any, mlp: nn.Module) -> Block:
    mixer = Branch(module.self_attn, module.input_layernorm)
    return Block(mixer, Branch(mlp, module.post_attention_layernorm), module.residual_multiplier)


@layout(Mixture, "GraniteMoeMoE", {"0e2f883773f52d90": "5.17", "2a932329e3b56a0c": "5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.router, module.experts)


@layout(Router, "GraniteMoeTopKRouter", {"eeef751922288392": "5.17", "9e9f4780440e88b8": "5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k)
