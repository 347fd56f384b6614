"""Whisper."""

from typing import Any

import torch
from torch import Tensor

from tritonq.blocks.layouts import Arguments, Branch, Mlp, SelfAttention, known, loops_over, plans, scaling
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.blocks.seq2seq import Seq2SeqBlock

known("WhisperAttention", {"cdf1ec9eec09504d": "5.17", "cea39fd4f72672d9": "5.27"})
loops_over("layers", "WhisperDecoder", {"bff0a5df5371de78": "5.17", "59838c42185719aa": "5.27"})


class _EncoderBlock(Seq2SeqBlock):
    def result(self, x: Tensor, calls: list[Arguments]) -> Tensor:
        limit = torch.finfo(torch.float16).max - 1000
        return x.clamp(-limit, limit) if x.dtype == torch.float16 else x


@plans("WhisperEncoderLayer", {"6fb925a55333a0ea": "5.17, 5.27"})
def encoder_block(block: Any, planner: Planner) -> Seq2SeqBlock:
    mixer = _attention(block.self_attn, block.self_attn_layer_norm, planner)
    return _EncoderBlock(block, planner, [mixer], _mlp(block))


@plans("WhisperDecoderLayer", {"a4762f30c36b587b": "5.17", "fab44ccd3535ee39": "5.27"})
def decoder_block(block: Any, planner: Planner) -> Seq2SeqBlock:
    mixer = _attention(block.self_attn, block.self_attn_layer_norm, planner)
    cross = _attention(block.encoder_attn, block.encoder_attn_layer_norm, planner, is_cross=True)
    return Seq2SeqBlock(block, planner, [mixer, cross], _mlp(block))


def _attention(module: Any, norm: Any, planner: Planner, is_cross: bool = False) -> Branch:
    planner.inline(module, "WhisperAttention")
    inputs = module.q_proj, module.k_proj, module.v_proj
    layout = SelfAttention(inputs, module.out_proj, module.head_dim, module.dropout, scaling, has_rotary=False)
    return Branch(module, norm, layout=layout._replace(is_decoder=module.is_decoder, is_cross=is_cross))


def _mlp(block: Any) -> Branch:
    if block.training and (block.dropout or block.activation_dropout):
        raise NotFusableError(block, "is in training mode")
    activation, down = block.activation_fn, block.fc2
    layout = Mlp((block.fc1,), activation, down, is_gated=False)
    return Branch(block.fc1, block.final_layer_norm, call=lambda up, x, _: down(activation(up(x))), layout=layout)
