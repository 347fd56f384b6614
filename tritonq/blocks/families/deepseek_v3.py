"""DeepSeek-V3. It has Llama's block, and its latent attention runs as it is."""

from typing import Any

from tritonq.blocks.layouts import (
    Mixture,
    layout,
)
from tritonq.core.decoder import Router


@layout(Mixture, "DeepseekV3MoE", {"0595cb1ed9f394ce": "5.17, 5.27"})
def mixture(own: Any) -> Mixture:
    return Mixture(own.gate, own.experts, own.shared_experts)


@layout(Router, "DeepseekV3TopkRouter", {"5f1535434620879f": "5.17, 5.27"})
def router(own: Any) -> Router:
    weights = {"is_sigmoid": True, "normalizes": bool(own.norm_topk_prob), "scale": own.routed_scaling_factor}
    choice = {"choice_bias": own.e_score_correction_bias, "groups": own.num_group, "top_groups": own.topk_group}
    return Router(own.weight, own.top_k, **weights, **choice)
