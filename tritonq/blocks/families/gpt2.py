"""GPT-2."""

from typing import Any

from torch import Tensor, nn

from tritonq.blocks.layouts import Arguments, Block, Branch, Mlp, SelfAttention, layout, scaling, without
from tritonq.blocks.planner import NotFusableError


@layout(Block, "GPT2Block", {"6c384f7a0558caef": "5.17", "cb7b5f6ef31c244e": "5.27"})
def block(module: Any) -> Block:
    return Block(Branch(module.attn, module.ln_1, call=_call_attention), Branch(module.mlp, module.ln_2))


@layout(Block, "GPT2Block-5.0", {"53dbb2bd42bc2cdc": "5.0"})
def early_block(module: Any) -> Block:
    return block(module)._replace(returns_tuple=True)


def _call_attention(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x, **without(arguments, "encoder_hidden_states", "encoder_attention_mask"))[0]


@layout(SelfAttention, "GPT2Attention", {"0376902082280279": "5.17", "2dfb1dba574b62a2": "5.27"})
def attention(module: Any) -> SelfAttention:
    if module.reorder_and_upcast_attn or module.is_cross_attention:
        raise NotFusableError(module, "is a cross-attention, or upcasts its scores")
    return SelfAttention(
        inputs=(module.c_attn,),
        output=module.c_proj,
        size=module.head_dim,
        dropout=module.attn_dropout.p,
        options=scaling,
        has_rotary=False,
        queries=module.split_size,
        after=module.resid_dropout,
    )


@layout(SelfAttention, "GPT2Attention-5.0", {"f4d37f0ec441e8b4": "5.0"})
def early_attention(module: Any) -> SelfAttention:
    return attention(module)._replace(options=lambda module: {})


@layout(Mlp, "GPT2MLP", {"f934f13623e2ec65": "5.0, 5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return Mlp((module.c_fc,), module.act, module.c_proj, is_gated=False, dropout=module.dropout)
