"""SmolLM3, in which some blocks have no rotary embedding."""

from typing import Any

from tritonq.blocks.layouts import (
    SelfAttention,
    layout,
    own_window,
    usual_attention,
)


@layout(SelfAttention, "SmolLM3Attention", {"9bb43434f0daa010": "5.17", "0513400032174168": "5.27"})
def attention(own: Any) -> SelfAttention:
    return usual_attention(own, options=own_window, has_rotary=bool(own.use_rope))
