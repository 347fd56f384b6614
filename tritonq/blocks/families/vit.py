"""ViT, and the attention of BERT. `encoder.py` has the blocks that no record describes."""

from typing import Any

from torch import Tensor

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
def block(own: Any) -> Block:
    mixer = Branch(own.attention, own.layernorm_before, dropout=own.dropout, call=_call_attention)
    return Block(mixer, Branch(own.mlp, own.layernorm_after, dropout=own.dropout))


def _call_attention(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x, arguments["attention_mask"], **without(arguments, "attention_mask"))[0]


@layout(SelfAttention, "ViTAttention", {"ae87572cc321348e": "5.17, 5.27"})
def attention(own: Any) -> SelfAttention:
    return usual_attention(own, has_rotary=False, is_decoder=False)


@layout(Mlp, "ViTMLP", {"19238529206dd57b": "5.17, 5.27"})
def mlp(own: Any) -> Mlp:
    return Mlp((own.fc1,), own.activation_fn, own.fc2, is_gated=False)


@layout(
    SelfAttention,
    "BertSelfAttention",
    {"bc35a0a9a32c69a2": "5.0", "16670770e78c37a3": "5.17", "48f9df5891b13942": "5.27"},
)
def bert_attention(own: Any) -> SelfAttention:
    return _without_output(own, own.dropout.p, scaling)


@layout(SelfAttention, "ViTSelfAttention-5.0", {"a74747f25fd6a5d0": "5.0"})
def early_attention(own: Any) -> SelfAttention:
    return _without_output(own, own.dropout_prob, lambda own: scaling(own) | {"is_causal": own.is_causal})


def _without_output(own: Any, dropout: float, options: Any) -> SelfAttention:
    inputs = own.query, own.key, own.value
    return SelfAttention(inputs, None, own.attention_head_size, dropout, options, has_rotary=False, is_decoder=False)
