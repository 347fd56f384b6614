"""Flux, whose text and image have weights of their own in the double blocks, and share them in the single ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.blocks import diffusion
from tritonq.blocks.diffusion import FeedForward, Heads, gated, modulated
from tritonq.blocks.layouts import plans
from tritonq.blocks.planner import NotFusableError, Planner

_Rotary = tuple[Tensor, Tensor]


class _Stream:
    """The modulation and the heads of the text's tokens, of the image's, or of both."""

    def __init__(self, attn: Any, norm: Any, planner: Planner, is_text: bool = False) -> None:
        planner.inline(norm, "AdaLayerNormZero", "AdaLayerNormZeroSingle")
        if getattr(norm, "emb", None) is not None:
            raise NotFusableError(norm, "embeds the time step itself")
        if is_text:
            layers = (
                [attn.to_added_qkv] if attn.fused_projections else [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
            )
        else:
            layers = [attn.to_qkv] if attn.fused_projections else [attn.to_q, attn.to_k, attn.to_v]
        norms = (attn.norm_added_q, attn.norm_added_k) if is_text else (attn.norm_q, attn.norm_k)
        self._norm, self.project = norm, modulated(planner, norm.norm, *layers)
        self.heads = Heads(planner, self.project, sum(self.project.sizes) // (3 * attn.head_dim), norms, each_head=True)

    def modulation(self, temb: Tensor, count: int) -> tuple[Tensor, ...]:
        """Shifts, scales and gains, each [batch, 1, features]."""
        vectors = self._norm.linear(self._norm.silu(temb)).unflatten(1, (count, 1, -1))
        return vectors.transpose(0, 1).contiguous().unbind()

    def can_take(self, text: Tensor, image: Tensor, temb: Tensor, rotary: _Rotary | None) -> bool:
        fits = self.heads.can_take(text, image) and (temb.dim(), temb.dtype) == (2, image.dtype)
        return fits and rotary is not None and self.heads.can_turn(rotary, (text.shape[1] + image.shape[1],))


def _inline(block: Any, planner: Planner, has_text_layers: bool) -> None:
    diffusion.check_block(block, planner)
    diffusion.inline_attention(block.attn, "FluxAttention", "FluxAttnProcessor", planner)
    if (block.attn.added_kv_proj_dim is not None) != has_text_layers:
        raise NotFusableError(block.attn, "is made for the other kind of block")


def _clipped(x: Tensor) -> Tensor:
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x


@plans("FluxTransformerBlock", {"078fe3fdcaba13f7": "0.43"})
def double_block(block: Any, planner: Planner) -> Callable[..., Any]:
    _inline(block, planner, has_text_layers=True)
    attn = block.attn
    streams = _Stream(attn, block.norm1_context, planner, is_text=True), _Stream(attn, block.norm1, planner)
    outputs = gated(planner, attn.to_add_out), gated(planner, diffusion.output_layer(attn, planner))
    mlps = FeedForward(block.ff_context, block.norm2_context, planner), FeedForward(block.ff, block.norm2, planner)

    def forward(
        block: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        inputs = encoder_hidden_states, hidden_states
        if joint_attention_kwargs or not streams[1].can_take(*inputs, temb, image_rotary_emb):
            return NotImplemented
        lengths, modulations = [x.shape[1] for x in inputs], [stream.modulation(temb, 6) for stream in streams]
        cos, sin = (table.split(lengths) for table in image_rotary_emb)
        turned = [
            stream.heads.turn(stream.project.with_modulation(inputs[i], *modulations[i][:2]), cos[i], sin[i])
            for i, stream in enumerate(streams)
        ]
        attended = streams[1].heads.attend(torch.cat(turned, dim=1)).split(lengths, dim=1)
        text, image = (
            mlps[i](outputs[i].with_gain(attended[i], inputs[i], modulation[2]), *modulation[3:])
            for i, modulation in enumerate(modulations)
        )
        return _clipped(text), image

    return forward


@plans("FluxSingleTransformerBlock", {"8f82d484b09c0cbe": "0.43"})
def single_block(block: Any, planner: Planner) -> Callable[..., Any]:
    _inline(block, planner, has_text_layers=False)
    stream = _Stream(block.attn, block.norm, planner)
    up = modulated(planner, block.norm.norm, block.proj_mlp, activation=block.act_mlp)
    output = gated(planner, block.proj_out)

    def forward(
        block: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: Any = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if joint_attention_kwargs or not stream.can_take(encoder_hidden_states, hidden_states, temb, image_rotary_emb):
            return NotImplemented
        x, (shift, scale, gain) = torch.cat([encoder_hidden_states, hidden_states], dim=1), stream.modulation(temb, 3)
        turned = stream.heads.turn(stream.project.with_modulation(x, shift, scale), *image_rotary_emb)
        both = torch.cat([stream.heads.attend(turned), up.with_modulation(x, shift, scale)], dim=2)
        return _clipped(output.with_gain(both, x, gain)).tensor_split([encoder_hidden_states.shape[1]], dim=1)

    return forward
