"""The text model of Llama 4. Its attention runs as it is."""

from typing import Any

from torch import Tensor

from tritonq.blocks.layouts import (
    Arguments,
    Block,
    Branch,
    Mixture,
    Mlp,
    call_mixer,
    layout,
    without,
)
from tritonq.core.decoder import Router


@layout(Block, "Llama4TextDecoderLayer", {"237ac5684c7df88a": "5.17", "69a6d4e09524ddd3": "5.27"})
def block(own: Any) -> Block:
    mlp = Branch(own.feed_forward, own.post_attention_layernorm, call=_call_mixture if own.is_moe_layer else None)
    return Block(Branch(own.self_attn, own.input_layernorm, call=_call_attention), mlp)


def _call_attention(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return call_mixer(module, x, without(arguments, "position_ids"))


def _call_mixture(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x)[0].view(x.shape)


@layout(Mlp, "Llama4TextMLP", {"45a473902fdea470": "5.0, 5.17, 5.27"})
def mlp(own: Any) -> Mlp:
    return Mlp((own.gate_proj, own.up_proj), own.activation_fn, own.down_proj)


@layout(Mixture, "Llama4TextMoe", {"539f98f5e48d26c4": "5.0, 5.17, 5.27"})
def mixture(own: Any) -> Mixture:
    return Mixture(own.router, own.experts, own.shared_expert, weighs_input=True)


@layout(Router, "Llama4Router", {"595ccfce7ce392e3": "5.0, 5.17, 5.27"})
def router(own: Any) -> Router:
    return Router(own.weight, own.top_k, own.bias, is_sigmoid=True, normalizes=False)
