"""GPT-2."""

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
    without,
)
from tritonq.blocks.planner import NotFusableError


@layout(Block, "GPT2Block", {"6c384f7a0558caef": "5.17", "cb7b5f6ef31c244e": "5.27"})
def block(own: Any) -> Block:
    return Block(Branch(own.attn, own.ln_1, call=_call_attention), Branch(own.mlp, own.ln_2))


@layout(Block, "GPT2Block-5.0", {"53dbb2bd42bc2cdc": "5.0"})
def early_block(own: Any) -> Block:
    return block(own)._replace(returns_tuple=True)


def _call_attention(module: Any, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x, **without(arguments, "encoder_hidden_states", "encoder_attention_mask"))[0]


@layout(SelfAttention, "GPT2Attention", {"0376902082280279": "5.17", "2dfb1dba574b62a2": "5.27"})
def attention(own: Any) -> SelfAttention:
    if own.reorder_and_upcast_attn or own.is_cross_attention:
        raise NotFusableError(own, "is a cross-attention, or upcasts its scores")
    layers = (own.c_attn,), own.c_proj
    return SelfAttention(
        *layers, own.head_dim, own.attn_dropout.p, scaling, False, queries=own.split_size, after=own.resid_dropout
    )


@layout(SelfAttention, "GPT2Attention-5.0", {"f4d37f0ec441e8b4": "5.0"})
def early_attention(own: Any) -> SelfAttention:
    return attention(own)._replace(options=lambda own: {})


@layout(Mlp, "GPT2MLP", {"f934f13623e2ec65": "5.0, 5.17, 5.27"})
def mlp(own: Any) -> Mlp:
    return Mlp((own.c_fc,), own.act, own.c_proj, is_gated=False, dropout=own.dropout)
