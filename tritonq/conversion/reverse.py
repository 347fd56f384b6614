"""`dequantize`: turn an int8 model back into a float one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.blocks import int8_cache
from tritonq.conversion.finalize import Model, finalize
from tritonq.conversion.notes import set_remarks
from tritonq.core.errors import InputError
from tritonq.introspect import adapters, heads, hooks, offload
from tritonq.nn import Int8Embedding, Int8Experts, MultiheadAttention, plans
from tritonq.nn.attention import INPUTS
from tritonq.nn.layer import OPTIONAL, int8_layers
from tritonq.nn.sharded import is_sharded
from tritonq.nn.single import SingleLayer
from tritonq.ops.checks import check_module

#: What only an int8 module holds.
_BUFFERS = ("codes", "weight_scale", "rotation", "_like", "_layout", "_hadamard", *OPTIONAL)
_ATTRIBUTES = (
    "_label _layout _static_params _tritonq_note _width _window _bias_is_folded _is_hf_initialized block factor "
    "_has_adapter _stamp input_key int8_attention is_read_directly is_rotated owner"
).split()


class ScaledEmbedding(nn.Embedding):
    """Stands in for a model's subclass of Embedding that scales the rows it looks up."""

    embed_scale: float

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


def dequantize(model: Model) -> Model:
    """Replace the int8 layers of `model` with float ones, in place, and return it.

    Their weights are what the codes stand for, with smoothing and rotation undone, so they keep the rounding error.
    Modules that take codes as their input stay as they are.
    """
    check_module("dequantize", model)
    check_whole(model)
    if not int8_layers(model):
        raise InputError(f"{type(model).__name__} has no int8 layer to dequantize")
    weights: dict[nn.Module, nn.Parameter] = {}  # by the layer that owns the codes, so that ties hold
    for layer in int8_layers(model).values():
        if (owner := getattr(layer, "owner", None)) is not None and owner not in weights:
            weights[owner] = _weight_of(owner)
    for module in model.modules():
        plans.forget(module)
        int8_cache.forget(module)
    try:
        _restore(model, weights)
    finally:
        finalize(model, True)  # it unfuses the blocks that have no int8 layer left
        set_remarks(model, [])
        adapters.follow_layouts(model)
        heads.recall_float_ties(model)
    return model


def check_whole(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_sharded(module) or offload.is_offloaded(module):
            how = "sharded over ranks" if is_sharded(module) else "offloaded"
            raise InputError(f"{name!r} is {how}; this needs the model whole and in memory")


@torch.inference_mode(False)
def _weight_of(layer: Any) -> nn.Parameter:
    return nn.Parameter(layer.weight.values_of())


def _restore(module: Any, weights: dict[nn.Module, nn.Parameter]) -> None:
    if isinstance(module, Int8Experts):
        _restore_experts(module)
    elif isinstance(module, MultiheadAttention) and "rounding" not in module._modules:
        _restore_attention(module)
    elif isinstance(module, SingleLayer | Int8Embedding) and not module.takes_codes:
        weight = weights.get(getattr(module, "owner", None) or module)
        make_float(module, _weight_of(module) if weight is None else weight)
    for child in module.children():
        _restore(child, weights)


def make_float(layer: Any, weight: nn.Parameter) -> None:
    """Turn a linear layer, a convolution or a table into a float one. It keeps its identity and its hooks."""
    kind: Any = next(base for base in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding) if isinstance(layer, base))
    attributes: dict[str, Any] = {}
    parameters = {"weight": weight} | layer._parameters
    if kind is nn.Embedding:
        del parameters["bias"]
        attributes = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}
        if layer.factor != 1:
            kind, attributes["embed_scale"] = ScaledEmbedding, layer.factor
    elif kind is not nn.Linear:
        like = kind(1, 1, layer.kernel_size, 1, layer.padding, layer.dilation, device="meta")
        attributes = {"_reversed_padding_repeated_twice": like._reversed_padding_repeated_twice}
    elif layer.is_transposed:
        from transformers.pytorch_utils import Conv1D

        kind, attributes = Conv1D, {"nx": layer.in_features, "nf": layer.out_features}
    _become(layer, kind, parameters)
    vars(layer).pop("is_transposed", None)  # experts have one of their own
    vars(layer).update(attributes | {key: vars(layer)[key] for key in attributes.keys() & vars(layer).keys()})


def _restore_experts(module: Any) -> None:
    layout, parameters = module.layout, dict(module._parameters)
    for part in layout.parts:
        weight = _weight_of(projection := module._modules[part])
        parameters[part] = nn.Parameter(weight.detach().mT.contiguous()) if layout.transposed else weight
        if projection.bias is not None:
            parameters[f"{part}_bias"] = projection.bias
    _become(module, layout.kind, parameters, layout.parts)


def _restore_attention(module: Any) -> None:
    parameters: dict[str, Any] = {f"{name}_weight": _weight_of(module._modules[name]) for name in INPUTS}
    is_packed, bias = module.embed_dim == module.kdim == module.vdim, module.in_proj_bias
    packed = nn.Parameter(torch.cat(list(parameters.values())).detach()) if is_packed else None
    parameters = (dict.fromkeys(parameters) if is_packed else parameters) | {"in_proj_weight": packed}
    parameters["in_proj_bias"] = None if bias is None else nn.Parameter(bias.detach())
    _become(module, nn.MultiheadAttention, parameters | module._parameters, INPUTS)
    vars(module)["_qkv_same_embed_dim"] = is_packed


def _become(
    module: nn.Module, kind: type[nn.Module], parameters: dict[str, Any], children: Collection[str] = ()
) -> None:
    state = vars(module)
    state["_parameters"] = parameters
    state["_buffers"] = {name: buffer for name, buffer in module._buffers.items() if name not in _BUFFERS}
    state["_modules"] = {name: child for name, child in module._modules.items() if name not in children}
    state["_non_persistent_buffers_set"] = module._non_persistent_buffers_set - set(_BUFFERS)
    for name in _ATTRIBUTES:
        state.pop(name, None)
    hooks.change_class(module, kind)
