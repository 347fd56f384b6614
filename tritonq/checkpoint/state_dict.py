"""Compress a state dict for sending or storing. The keys and the arithmetic are those of FederatedScope."""

from collections.abc import Callable, ItemsView, Mapping
from typing import Any

import torch
from torch import Tensor

from tritonq.core.errors import InputError

_DTYPES = {8: torch.int8, 16: torch.int16}


def quantize_state_dict(
    state: Mapping[str, Any],
    nbits: int = 8,
    stochastic: bool = False,
    *,
    filter: Callable[[str, Tensor], bool] | None = None,
    generator: torch.Generator | None = None,
) -> dict[str, Any]:
    """A new dict, with `KEY_quant` and `KEY_scale` in the place of each chosen `KEY`. The others pass through.

    Args:
        nbits: 8 or 16. The scale is `max|x| / (2 ** (nbits - 1) - 1)`, one for each tensor.
        stochastic: round up or down at random, so that the expected result is the value. `generator` decides.
        filter: which floating tensors to take, by key and tensor. By default those of two or more dimensions whose key
            ends in "weight".
    """
    if not isinstance(nbits, int) or nbits not in _DTYPES:
        raise InputError(f"nbits must be 8 or 16, not {nbits!r}")
    most, result = 2 ** (nbits - 1) - 1, {}
    for key, value in _items(state):
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if not is_float or not (filter(key, value) if filter else str(key).endswith("weight") and value.dim() >= 2):
            result[key] = value
            continue
        if f"{key}_quant" in state or f"{key}_scale" in state:
            raise InputError(f"{key!r} cannot be quantized, as the state dict has {key}_quant or {key}_scale already")
        values = value.detach().to(torch.promote_types(value.dtype, torch.float32))
        scale = (values.abs().max() if values.numel() else values.new_zeros(())) / most
        if not scale.isfinite():
            raise InputError(f"{key!r} holds NaN or infinity")
        steps = values / scale if scale else torch.zeros_like(values)
        if stochastic:
            device = generator.device if generator else steps.device
            chance = torch.rand(steps.shape, generator=generator, device=device)
            steps = steps.floor() + (chance.to(steps.device) < steps - steps.floor())
        result[f"{key}_quant"], result[f"{key}_scale"] = steps.round().clamp(-most, most).to(_DTYPES[nbits]), scale
    return _with_metadata(state, result)


def dequantize_state_dict(state: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `quantize_state_dict`, in fp32; or in fp64 for tensors that were."""
    result, scales = {}, set()
    for key, value in _items(state):
        name = str(key).removesuffix("_quant")
        if name == str(key) or not (name.endswith("weight") or f"{name}_scale" in state):
            result[key] = value
            continue
        if f"{name}_scale" not in state or name in state:
            raise InputError(f"{key!r} needs {name}_scale beside it, and no {name}")
        codes, scale = torch.as_tensor(value), torch.as_tensor(state[f"{name}_scale"])
        if scale.numel() != 1 or not (scale.isfinite() and scale >= 0):
            raise InputError(f"{name}_scale is {state[f'{name}_scale']!r}; it must be one finite number, not negative")
        dtype = torch.promote_types(scale.dtype, torch.float32)
        result[name] = codes.to(dtype) * scale.reshape(()).to(codes.device, dtype)
        scales.add(f"{name}_scale")
    return _with_metadata(state, {key: value for key, value in result.items() if key not in scales})


def _items(state: object) -> ItemsView[str, Any]:
    if not isinstance(state, Mapping):
        raise InputError(f"a state dict is a dict, not {type(state).__name__}; call model.state_dict()")
    return state.items()


def _with_metadata(state: Any, result: dict[str, Any]) -> dict[str, Any]:
    """`result` with the `_metadata` of `state`, from which modules read their version."""
    if hasattr(state, "_metadata"):
        result = type(state)(result)
        result._metadata = state._metadata  # type: ignore[attr-defined]
    return result
