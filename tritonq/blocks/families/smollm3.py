"""SmolLM3, in which some blocks have no rotary embedding."""

from typing import Any

from tritonq.blocks.layouts import SelfAttention, layout, module_window, usual_attention


@layout(SelfAttention, "SmolLM3Attention", {"9bb43434f0daa010": "5.17", "0513400032174168": "5.27"})
def attention(module: Any) -> SelfAttention:
    return usual_attention(module, options=module_window, has_rotary=bool(module.use_rope))
