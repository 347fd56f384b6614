"""ViT, and the attention of BERT. `encoder.py` has the blocks that no record describes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tritonq.blocks.layouts import (
    Arguments,
    Block,
    Branch,
    Mlp,
    SelfAttention,
    layout,
    scaling,
    usual_attention,
    without,
)


@layout(Block, "ViTLayer", {"4950116525d1c131": "5.17, 5.27"})
def block(module: Any) -> Block:
    mixer = Branch(module.attention, module.layernorm_before, dropout=module.dropout, call=_call_attention)
    return Block(mixer, Branch(module.mlp, module.layernorm_after, dropout=module.dropout))


def _call_attention(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x, arguments["attention_mask"], **without(arguments, "attention_mask"))[0]


@layout(SelfAttention, "ViTAttention", {"ae87572cc321348e": "5.17, 5.27"})
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, has_rotary=False, is_decoder=False)


@layout(Mlp, "ViTMLP", {"19238529206dd57b": "5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return Mlp((module.fc1,), module.activation_fn, module.fc2, is_gated=False)


@layout(
    SelfAttention,
    "BertSelfAttention",
    {"bc35a0a9a32c69a2": "5.0", "16670770e78c37a3": "5.17", "48f9df5891b13942": "5.27"},
)
def bert_attention(module: Any) -> SelfAttention:
    return _without_output(module, module.dropout.p, scaling)


@layout(SelfAttention, "ViTSelfAttention-5.0", {"a74747f25fd6a5d0": "5.0"})
def early_attention(module: Any) -> SelfAttention:
    return _without_output(module, module.dropout_prob, lambda attn: scaling(attn) | {"is_causal": attn.is_causal})


def _without_output(module: Any, dropout: float, options: Callable[[nn.Module], Arguments]) -> SelfAttention:
    inputs = module.query, module.key, module.value
    return SelfAttention(inputs, None, module.attention_head_size, dropout, options, has_rotary=False, is_decoder=False)
