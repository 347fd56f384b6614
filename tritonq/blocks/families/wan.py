"""Wan, which attends to its video, then to the text and perhaps to an image."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tritonq.blocks import diffusion, parts
from tritonq.blocks.diffusion import FeedForward, Heads, gated, modulated
from tritonq.blocks.layouts import plans
from tritonq.blocks.planner import NotFusableError, Planner

#: If an image is given, its tokens come before this many of the text.
_TEXT_TOKENS = 512


class _CrossAttention:
    """`x + attn(norm(x), states)`"""

    def __init__(self, attn: Any, norm: nn.Module, planner: Planner) -> None:
        diffusion.inline_attention(attn, "WanAttention", "WanAttnProcessor", planner)
        if is_identity := parts.does_nothing(norm):
            planner.skip(norm)
        is_joined, self._query = attn.fused_projections, planner.step(attn.to_q, norm=None if is_identity else norm)
        self._heads = Heads(planner, self._query, attn.heads, [attn.norm_q], each_head=False)
        self._memories = [(planner.step(*([attn.to_kv] if is_joined else [attn.to_k, attn.to_v])), attn.norm_k)]
        if attn.add_k_proj is not None:
            layers = [attn.to_added_kv] if is_joined else [attn.add_k_proj, attn.add_v_proj]
            self._memories.append((planner.step(*layers), attn.norm_added_k))
        self._output = planner.step(diffusion.output_layer(attn, planner), residual=True)

    def can_take(self, states: Tensor) -> bool:
        return len(self._memories) == 1 or states.shape[1] > _TEXT_TOKENS

    def __call__(self, x: Tensor, states: Tensor) -> Tensor:
        sources = [states] if len(self._memories) == 1 else [states[:, -_TEXT_TOKENS:], states[:, :-_TEXT_TOKENS]]
        query, outs = self._heads.turn(self._query(x)), []
        for (project, norm), source in zip(self._memories, sources, strict=True):
            key, value = project(source).chunk(2, dim=2)
            outs.append(self._heads.attend(query, (norm(key), value)))
        return self._output(sum(outs[1:], outs[0]), x)


@plans("WanTransformerBlock", {"6a5bbd2c48142657": "0.43"})
def block(block: Any, planner: Planner) -> Callable[..., Any]:
    diffusion.check_block(block, planner)
    diffusion.inline_attention(attn := block.attn1, "WanAttention", "WanAttnProcessor", planner)
    if attn.add_k_proj is not None or attn.is_cross_attention:
        raise NotFusableError(attn, "is a cross-attention")
    layers = [attn.to_qkv] if attn.fused_projections else [attn.to_q, attn.to_k, attn.to_v]
    project = modulated(planner, block.norm1, *layers)
    heads = Heads(planner, project, attn.heads, (attn.norm_q, attn.norm_k), each_head=False)
    output = gated(planner, diffusion.output_layer(attn, planner))
    cross, mlp = _CrossAttention(block.attn2, block.norm2, planner), FeedForward(block.ffn, block.norm3, planner)

    def forward(block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Any:
        x, states = hidden_states, encoder_hidden_states
        if not (
            heads.can_take(x, states)
            and cross.can_take(states)
            and heads.can_turn(rotary_emb or (), (1, x.shape[1], 1))
        ):
            return NotImplemented
        vectors = block.scale_shift_table + (temb if temb.dim() == 4 else temb[:, None]).float()
        shift, scale, gain, *for_mlp = vectors.movedim(2, 0).contiguous()  # for each sample, or for each token
        cos, sin = (table[0, :, 0, i::2].repeat_interleave(2, dim=1) for i, table in enumerate(rotary_emb))
        attended = heads.attend(heads.turn(project.with_modulation(x, shift, scale), cos, sin))
        return mlp(cross(output.with_gain(attended, x, gain), states), *for_mlp)

    return forward
