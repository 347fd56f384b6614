"""The text model of Llama 4. Its attention runs as it is."""

from typing import Any

from torch import Tensor, nn

from tritonq.blocks.layouts import Arguments, Block, Branch, Mixture, Mlp, call_mixer, layout, without
from tritonq.core.decoder import Router


@layout(Block, "Llama4TextDecoderLayer", {"237ac5684c7df88a": "5.17", "69a6d4e09524ddd3": "5.27"})
def block(module: Any) -> Block:
    call = _call_mixture if module.is_moe_layer else None
    mlp = Branch(module.feed_forward, module.post_attention_layernorm, call=call)
    return Block(Branch(module.self_attn, module.input_layernorm, call=_call_attention), mlp)


def _call_attention(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return call_mixer(module, x, without(arguments, "position_ids"))


def _call_mixture(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x)[0].view(x.shape)


@layout(Mlp, "Llama4TextMLP", {"45a473902fdea470": "5.0, 5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return Mlp((module.gate_proj, module.up_proj), module.activation_fn, module.down_proj)


@layout(Mixture, "Llama4TextMoe", {"539f98f5e48d26c4": "5.0, 5.17, 5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.router, module.experts, module.shared_expert, weighs_input=True)


@layout(Router, "Llama4Router", {"595ccfce7ce392e3": "5.0, 5.17, 5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k, module.bias, is_sigmoid=True, normalizes=False)
