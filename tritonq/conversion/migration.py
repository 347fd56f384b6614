"""Load state that was written under other options, or by an earlier release."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.core.weight import QuantizedWeight
from tritonq.nn.linear import float_matrix, is_conv1d

KEY = "tritonq"

_KEYS = ("codes", "weight_scale", "multiplier", "rotation", "input_scale", "input_zero_point", "weight_sum")


def accept_codes(layer: nn.Module) -> None:
    """Let a layer that stays float load a state dict in which it is int8."""
    if (type(layer) is nn.Linear or is_conv1d(layer)) and "weight" in layer._parameters:
        # A registered hook would hold a weak reference to the layer, which breaks copies once that converts after all.
        hooks: Any = layer._load_state_dict_pre_hooks
        hooks[KEY] = functools.partial(_dequantize_entries, float_matrix(layer).shape[1], is_conv1d(layer))


def _dequantize_entries(in_features: int, transposed: bool, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if all(prefix + key in state_dict for key in ("codes", "weight_scale", "rotation")):
        codes, scale, multiplier, rotation, *_rest = (state_dict.pop(prefix + key, None) for key in _KEYS)
        weights = QuantizedWeight(
            codes, scale, None, multiplier, zero_point=state_dict.pop(prefix + "weight_zero_point", None)
        )
        matrix = weights.matrix(bool(rotation), in_features, int(rotation))
        state_dict[prefix + "weight"] = matrix.T if transposed else matrix


def accept_folds(model: nn.Module) -> None:
    """Let the model's BatchNorms load a state dict from a release that folded them into their convolutions."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            hooks: Any = norm._load_state_dict_pre_hooks
            hooks[KEY] = functools.partial(_absorb_entries, norm.eps)


def absorb_fold(norm: Any) -> None:
    """Give a BatchNorm that has the buffer `folded` the statistics of what its convolution now gives."""
    state = {name: own for name, own in (norm._parameters | norm._buffers).items() if own is not None}
    _absorb_entries(norm.eps, state, "")
    del norm.folded
    for name, value in state.items():
        if value is not (old := getattr(norm, name)):
            setattr(norm, name, nn.Parameter(value.detach(), old.requires_grad) if name == "weight" else value)
    accept_folds(norm)


def _absorb_entries(eps: float, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The stored convolution gives `gain * y + shift`. The norm's entries change so that it maps that as it did `y`."""
    if prefix + "folded" not in state_dict:
        return
    gain, shift = state_dict.pop(prefix + "folded").float()
    gain = torch.where(gain == 0, 1, gain)
    mean, variance, weight = (state_dict.get(prefix + name) for name in ("running_mean", "running_var", "weight"))
    assert mean is not None and variance is not None  # noqa: PT018
    spread = variance.float() + eps
    new_variance = (gain**2 * spread - eps if weight is None else gain**2 * variance).to(variance.dtype)
    state_dict[prefix + "running_mean"] = (shift + gain * mean).to(mean.dtype)
    state_dict[prefix + "running_var"] = new_variance
    if weight is not None:
        state_dict[prefix + "weight"] = (weight / gain * ((new_variance.float() + eps) / spread).sqrt()).to(
            weight.dtype
        )
