"""DeepSeek-V3. It has Llama's block, and its latent attention runs as it is."""

from typing import Any

from tritonq.blocks.layouts import Mixture, layout
from tritonq.core.decoder import Router


@layout(Mixture, "DeepseekV3MoE", {"0595cb1ed9f394ce": "5.17, 5.27"})
def mixture(module: Any) -> Mixture:
    return Mixture(module.gate, module.experts, module.shared_experts)


@layout(Router, "DeepseekV3TopkRouter", {"5f1535434620879f": "5.17, 5.27"})
def router(module: Any) -> Router:
    weights = {"is_sigmoid": True, "normalizes": bool(module.norm_topk_prob), "scale": module.routed_scaling_factor}
    choice = {
        "choice_bias": module.e_score_correction_bias,
        "groups": module.num_group,
        "top_groups": module.topk_group,
    }
    return Router(module.weight, module.top_k, **weights, **choice)
