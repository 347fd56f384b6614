"""T5, whose first block makes a bias for each pair of positions, and hands it on to the others."""

from typing import Any

import torch
from torch import Tensor, nn

from tritonq.blocks.layouts import (
    Arguments,
    Branch,
    Mlp,
    SelfAttention,
    known,
    layout,
    loops_over,
    plans,
    scaling,
    without,
)
from tritonq.blocks.planner import NotFusableError, Planner
from tritonq.blocks.seq2seq import Seq2SeqBlock
from tritonq.introspect import fingerprints

known("T5Attention", {"76b7c5f62a0c4bc2": "5.17", "5454ce9323dcec5b": "5.27"})
known("T5LayerSelfAttention", {"34bee5caa02081ec": "5.17", "0e58f5cf036b6570": "5.27"})
known("T5LayerCrossAttention", {"66af3988f28f98d9": "5.17", "760920066d107fc8": "5.27"})
known("T5LayerFF", {"d44d3293e99de6b0": "5.0, 5.17, 5.27"})
loops_over("block", "T5Stack", {"7953b50796045eb4": "5.17", "b47ca56ae9ed23df": "5.27"})


class _Block(Seq2SeqBlock):
    """Where T5 would hand on a bias of zeros, it hands on None, which the next block takes for the same."""

    def __init__(self, block: nn.Module, planner: Planner, attentions: list[Branch], mlp: Branch) -> None:
        super().__init__(block, planner, attentions, mlp)
        self._attention: Any = attentions[0].module

    def calls(self, x: Tensor, arguments: Arguments) -> list[Arguments] | None:
        if x.dtype == torch.float16 or (calls := super().calls(x, arguments)) is None:
            return None
        for call, name in zip(calls, ("position_bias", "encoder_decoder_position_bias"), strict=False):
            call["position_bias"] = arguments[name]
        if arguments["position_bias"] is None and self._attention.has_relative_attention_bias:
            calls[0]["position_bias"] = self._bias(x, calls[0][fingerprints.signature_of(self._attention).cache])
        return calls

    def _bias(self, x: Tensor, cache: Any) -> Tensor:
        tokens, index = x.shape[1], self._attention.layer_idx
        keys, past = (
            (tokens, 0) if cache is None else (cache.get_mask_sizes(tokens, index)[0], cache.get_seq_length(index))
        )
        return self._attention.compute_bias(tokens, keys, device=x.device, past_seen_tokens=past).contiguous()

    def result(self, x: Tensor, calls: list[Arguments]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return x, calls[0]["position_bias"], calls[1]["position_bias"] if len(calls) > 1 else None


@plans("T5Block", {"b0bb71559f3e5ae7": "5.17", "e29eff111104ed16": "5.27"})
def block(block: Any, planner: Planner) -> Seq2SeqBlock:
    planner.inspected.append(block.layer)
    attentions = [_attention(block.layer[i], planner, is_cross=i == 1) for i in range(1 + block.is_decoder)]
    planner.inline(last := block.layer[-1], "T5LayerFF")
    if any(parameter.dtype == torch.float16 for parameter in attentions[0].before.parameters()):  # type: ignore[union-attr]
        raise NotFusableError(block, "looks for overflows in fp16; bf16 can be fused")
    return _Block(block, planner, attentions, Branch(last.DenseReluDense, last.layer_norm, dropout=last.dropout))


def _attention(layer: Any, planner: Planner, is_cross: bool) -> Branch:
    planner.inline(layer, "T5LayerCrossAttention" if is_cross else "T5LayerSelfAttention")
    planner.inline(module := layer.EncDecAttention if is_cross else layer.SelfAttention, "T5Attention")
    if is_cross and module.has_relative_attention_bias:
        raise NotFusableError(module, "is a cross-attention with a bias of its own")
    inputs = module.q, module.k, module.v
    layout = SelfAttention(inputs, module.o, module.key_value_proj_dim, module.dropout, scaling, has_rotary=False)
    layout = layout._replace(is_decoder=module.is_decoder, is_cross=is_cross)
    return Branch(module, layer.layer_norm, dropout=layer.dropout, call=_call_attention, layout=layout)


def _call_attention(module: nn.Module, x: Tensor, arguments: Arguments) -> Tensor:
    return module(x, mask=arguments["attention_mask"], **without(arguments, "attention_mask"))[0]


@layout(Mlp, "T5DenseActDense", {"9adc5fafbc45e700": "5.0, 5.17, 5.27"})
def mlp(module: Any) -> Mlp:
    return _mlp(module, module.wi)


@layout(Mlp, "T5DenseGatedActDense", {"1ccc0ebaaeee30c0": "5.0, 5.17, 5.27"})
def gated_mlp(module: Any) -> Mlp:
    return _mlp(module, module.wi_0, module.wi_1)


def _mlp(module: Any, *inputs: Any) -> Mlp:
    if inputs[0].weight.dtype != module.wo.weight.dtype:
        raise NotFusableError(module.wo, "has another dtype than the layer before it")
    return Mlp(inputs, module.act, module.wo, is_gated=len(inputs) > 1, dropout=module.dropout)
