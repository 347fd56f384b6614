"""Recognise the small modules that can run inside a layer's call, and read their settings."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import nn

from tritonq.core.spec import Norm
from tritonq.introspect import fingerprints

_ACTIVATIONS = {
    "ReLU": "relu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Hardswish": "hardswish",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "NewGELUActivation": "gelu_tanh",
}


def activation_in(module: Any) -> tuple[str, float] | None:
    """The name and the parameter of the epilogue's activation that the module computes, if there is one."""
    body = fingerprints.name_of(module)
    if body in _ACTIVATIONS:
        return _ACTIVATIONS[body], 0.0
    if body == "LeakyReLU":
        return "leaky_relu", float(module.negative_slope)
    if body == "ELU":
        return "elu", float(module.alpha)
    if body == "Hardtanh" and (module.min_val, module.max_val) == (0, 6):
        return "relu6", 0.0
    approximation = module.approximate if body == "GELU" else None
    if body == "GELUActivation":  # it calls `module.act`
        act = module.act
        if isinstance(act, functools.partial) and act.func is F.gelu and not act.args:
            approximation = act.keywords.get("approximate", "none")
        elif act is F.gelu:
            approximation = "none"
    return {"none": ("gelu", 0.0), "tanh": ("gelu_tanh", 0.0)}.get(approximation or "")


def norm_in(module: Any, width: int) -> Norm | None:
    """The module's settings, if it is a known norm over just the last dimension, and that has `width` values."""
    body, inner = fingerprints.name_of(module), fingerprints.method_name(module, "_norm")
    if body == "LlamaRMSNorm" or (body, inner) == ("Llama4TextRMSNorm", "Llama4TextRMSNorm._norm"):
        norm = Norm("rms", width, module.variance_epsilon, module.weight)
    elif body in ("GemmaRMSNorm", "Llama4TextRMSNorm") and inner == "GemmaRMSNorm._norm":
        norm = Norm("rms", width, module.eps, module.weight, offset=float(body == "GemmaRMSNorm"))
    elif body in ("LayerNorm", "FP32LayerNorm") and tuple(module.normalized_shape) == (width,):
        norm = Norm("layer", width, module.eps, module.weight, module.bias)
    elif body == "RMSNorm" and tuple(module.normalized_shape) == (width,) and module.eps is not None:
        norm = Norm("rms", width, module.eps, module.weight)
    else:
        return None
    fits = all(vector is None or vector.shape == (width,) for vector in (norm.weight, norm.bias))
    lacks_weight = body == "LlamaRMSNorm" and norm.weight is None
    return norm if fits and isinstance(norm.eps, float | int) and not lacks_weight else None


def is_batch_norm(module: Any, layer: nn.Module) -> bool:
    """Whether it is a BatchNorm that can follow `layer`, with running statistics for each of its outputs."""
    kind = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d if isinstance(layer, nn.Conv1d) else ()
    if not isinstance(module, kind) or fingerprints.name_of(module) != "BatchNorm":
        return False
    statistics: Any = (module.running_mean, module.running_var)  # type: ignore[attr-defined]
    return all(vector is not None and vector.shape == (layer.out_channels,) for vector in statistics)


def does_nothing(module: Any) -> bool:
    body = fingerprints.name_of(module)
    return body == "Identity" or (body == "Dropout" and (not module.training or module.p == 0))
