"""Qwen3-Next and Qwen3.5. Their linear attention and their gated attention run as they are."""

from typing import Any

from torch import Tensor, nn

from tritonq.blocks.layouts import Arguments, Block, Branch, layout, without
from tritonq.blocks.planner import NotFusableError
from tritonq.core.decoder import Router


@layout(
    Block,
    "Qwen3NextDecoderLayer Qwen3_5MoeDecoderLayer Qwen3_5DecoderLayer",
    {"b766dba7cc880e20": "5.17", "c62cbbe6e41b9164": "5.27", "346cde5348062db5": "5.17", "e31de8ffb554317f": "5.27"},
)
def block(module: Any) -> Block:
    if module.block_type == "linear_attention":
        mixer = Branch(module.linear_attn, module.input_layernorm, call=_call_linear_attention)
    elif module.block_type == "full_attention":
        mixer = Branch(module.self_attn, module.input_layernorm)
    else:
        raise NotFusableError(module, f"has a token mixer of the unknown type {module.block_type!r}")
    return Block(mixer, Branch(module.mlp, module.post_attention_layernorm, call=_call_mlp))


def _call_linear_attention(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    arguments = without(arguments, "position_embeddings", "position_ids")
    if "past_key_values" in arguments:
        arguments["cache_params"] = arguments.pop("past_key_values")
    return module(hidden_states=x, **arguments)


def _call_mlp(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return out[0] if isinstance(out := module(x), tuple) else out


@layout(Router, "Qwen3_5MoeTopKRouter", {"16e010b12d64231f": "5.17, 5.27"})
def router(module: Any) -> Router:
    return Router(module.weight, module.top_k)
