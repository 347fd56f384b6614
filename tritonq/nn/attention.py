"""The int8 replacement for nn.MultiheadAttention."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq.core.errors import InputError
from tritonq.introspect.copies import without_matrices
from tritonq.nn.attending import Call, attend
from tritonq.nn.compat.linear import CodesLinear
from tritonq.nn.compat.requantizing import Requantizing
from tritonq.nn.layer import move_weight
from tritonq.nn.linear import Int8Linear, linear_around
from tritonq.nn.qtensor import QTensor, as_qtensor, is_quantized
from tritonq.nn.replacement import Replacement
from tritonq.nn.scaling import Scaling
from tritonq.nn.weight import FloatWeight

INPUTS = ("q_proj", "k_proj", "v_proj")
_TORCH_AO_NAMES = {"q_proj": "linear_Q", "k_proj": "linear_K", "v_proj": "linear_V", "out_proj": "out_proj"}
_OPTIONS = ("embed_dim", "kdim", "vdim", "num_heads", "head_dim", "dropout", "batch_first", "add_zero_attn")


def projections(module: Any) -> dict[str, nn.Linear]:
    """The four projections of a float module, as layers that share its memory."""
    packed, bias = module.in_proj_weight, module.in_proj_bias
    weights = [getattr(module, f"{name}_weight") for name in INPUTS] if packed is None else packed.chunk(3)
    layers = {}
    for index, name in enumerate(INPUTS):
        layers[name] = linear_around(weights[index], module.training)
        if bias is not None:
            layers[name].bias = nn.Parameter(bias.chunk(3)[index].detach().clone(), bias.requires_grad)
    return layers | {"out_proj": module.out_proj}


class _Rounding(Requantizing):
    def forward(self, x: Tensor) -> QTensor:
        return QTensor.quantize(x, self.scale, self.zero_point, self._code_dtype or torch.int8)


class MultiheadAttention(Replacement, nn.MultiheadAttention):
    """Called as nn.MultiheadAttention is. Make one with `from_float`.

    Its projections are the layers `q_proj`, `k_proj`, `v_proj` and `out_proj`. With `int8_attention`, both products of
    the attention are int8 too, and pass no gradient; without it PyTorch's fused attention runs between them.
    """

    q_proj: Int8Linear
    k_proj: Int8Linear
    v_proj: Int8Linear
    _is_hf_initialized = True  # keeps transformers from resetting its parameters

    def __init__(self, module: nn.Module, *, int8_attention: bool = True, rotate: bool = True) -> None:
        if hasattr(module, "linear_Q"):
            self._build(module, int8_attention)
            for name, ao_name in _TORCH_AO_NAMES.items():
                self.add_module(name, CodesLinear.from_float(module.get_submodule(ao_name)))
            self.rounding = _Rounding()
            self.rounding._calibrate_as(module.get_submodule("quant_attn_output"), None, None)
        else:
            self._build(module, int8_attention, dict.fromkeys((*INPUTS, "out_proj"), Scaling(rotate=rotate)))

    @classmethod
    def from_float(cls, module: nn.Module, *, int8_attention: bool = True, rotate: bool = True) -> Self:
        """From an nn.MultiheadAttention, left as it is; the result takes floats or a QTensor, and gives floats.

        Or from torch.ao's observed one, with the scales that it saw; the result takes and gives a QTensor.
        """
        return cls(module, int8_attention=int8_attention, rotate=rotate)

    @classmethod
    def with_scaling(cls, module: nn.Module, scalings: Mapping[str, Scaling]) -> Self:
        result = cls.__new__(cls)
        result._build(module, False, scalings)
        return result

    @classmethod
    def empty(cls, module: nn.Module, **options: Any) -> Self:
        like = without_matrices(module)
        like._modules = {name: without_matrices(child) for name, child in module.named_children()}
        return cls(like, int8_attention=bool(options["int8_attention"]))

    @property
    def stored_kind(self) -> str | None:  # type: ignore[override]
        return None if "rounding" in self._modules else "attention"

    def stored_options(self) -> dict[str, Any]:
        return {"int8_attention": self.int8_attention}

    def to_float(self) -> None:
        parameters = {f"{name}_weight": getattr(self, name).float_parameter() for name in INPUTS}
        is_packed, bias = self.embed_dim == self.kdim == self.vdim, self.in_proj_bias
        packed = nn.Parameter(torch.cat(list(parameters.values())).detach()) if is_packed else None
        parameters = (dict.fromkeys(parameters) if is_packed else parameters) | {"in_proj_weight": packed}
        parameters["in_proj_bias"] = None if bias is None else nn.Parameter(bias.detach())
        self._become(nn.MultiheadAttention, parameters | self._parameters, INPUTS)
        self._qkv_same_embed_dim = is_packed

    def _build(self, module: nn.Module, int8_attention: bool, scalings: Mapping[str, Scaling] | None = None) -> None:
        nn.Module.__init__(self)
        if not isinstance(module, nn.MultiheadAttention) or isinstance(module, MultiheadAttention):
            raise InputError(f"MultiheadAttention is made from an nn.MultiheadAttention, not {type(module).__name__}")
        for name in (*_OPTIONS, "bias_k", "bias_v", "training"):
            setattr(self, name, getattr(module, name))
        self.int8_attention = int8_attention
        self._qkv_same_embed_dim = False  # which keeps nn.TransformerEncoderLayer off its float fast path
        if scalings:
            for name, layer in projections(module).items():
                self.add_module(name, Int8Linear.with_scaling(layer, scalings[name]))

    def forward(  # type: ignore[override]
        self,
        query: Tensor | QTensor,
        key: Tensor | QTensor,
        value: Tensor | QTensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor | QTensor, Tensor | None]:
        def floats(x: Any) -> Tensor:
            return as_qtensor(x, "MultiheadAttention").dequantize() if is_quantized(x) else x

        static = "rounding" in self._modules
        pairs = ((self.q_proj, query), (self.k_proj, key), (self.v_proj, value))
        q, k, v = (floats(layer(x if static else floats(x))) for layer, x in pairs)
        call = Call(q, k, v, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        out, weights = attend(self, call, self.int8_attention)
        return self.out_proj(self.rounding(out) if static else out), weights

    @property
    def in_proj_weight(self) -> Tensor | None:  # type: ignore[override]
        """A read-only stand-in, as a layer's `weight` is."""
        if not self.embed_dim == self.kdim == self.vdim:
            return None
        like, layers = self.q_proj._like.expand(3 * self.embed_dim, self.kdim), (self.q_proj, self.k_proj, self.v_proj)
        return FloatWeight.of(self.q_proj, like, lambda: torch.cat([layer._dequantize() for layer in layers]), None)

    @property
    def in_proj_bias(self) -> Tensor | None:  # type: ignore[override]
        return None if self.q_proj.bias is None else torch.cat([self.q_proj.bias, self.k_proj.bias, self.v_proj.bias])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Hand each projection its share of a float module's state dict."""
        for kind in ("weight", "bias"):
            if (key := f"{prefix}in_proj_{kind}") in state_dict:
                keys = (f"{prefix}{name}.{kind}" for name in INPUTS)
                move_weight(state_dict, key, dict(zip(keys, state_dict[key].chunk(3), strict=True)))
        for name in INPUTS:
            if (key := f"{prefix}{name}_weight") in state_dict:
                move_weight(state_dict, key, {f"{prefix}{name}.weight": state_dict[key]})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
