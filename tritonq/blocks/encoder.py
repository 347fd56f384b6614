"""BERT-style encoders. BERT's norms follow the residual and feed the next one, so they cannot be fused."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tritonq.blocks.attention import Attention
from tritonq.blocks.layouts import SelfAttention
from tritonq.blocks.planner import Planner


def bert_intermediate(block: Any, body: str, planner: Planner) -> Callable[..., Any]:
    step = planner.step(block.dense, activation=block.intermediate_act_fn)
    return lambda block, hidden_states: step(hidden_states)


def bert_output(block: Any, body: str, planner: Planner) -> Callable[..., Any]:
    planner.skip(block.dropout)
    step = planner.step(block.dense, residual=True)
    return lambda block, hidden_states, input_tensor: block.LayerNorm(step(hidden_states, input_tensor))


def early_vit(block: Any, body: str, planner: Planner) -> Callable[..., Any]:
    """Early in transformers 5, ViT's block is divided as BERT's is."""
    outer, intermediate, output = block.attention, block.intermediate, block.output
    planner.inline(outer, "ViTAttention-5.0")
    module = outer.attention
    attention = Attention(module, planner.read(module, SelfAttention), planner, block.layernorm_before)
    planner.inline(outer.output, "ViTSelfOutput-5.0")
    planner.inline(intermediate, "BertIntermediate")
    planner.inline(output, "ViTOutput-5.0")
    planner.skip(outer.output.dropout)
    planner.skip(output.dropout)
    project = planner.step(outer.output.dense, residual=True)
    up = planner.step(intermediate.dense, norm=block.layernorm_after, activation=intermediate.intermediate_act_fn)
    down = planner.step(output.dense, residual=True)

    def forward(block: nn.Module, hidden_states: Tensor) -> Tensor:
        x = project(attention(module, hidden_states, None, {})[0], hidden_states)
        return down(up(x), x)

    return forward


PLANS = {"BertIntermediate": bert_intermediate, "BertOutput": bert_output, "ViTLayer-5.0": early_vit}
