"""The base class of modules with a quantized output, and how they read a calibrated float module.

torch.ao's observed, QAT and reference modules are read by their attributes, so torch.ao is never imported.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.core.config import QuantParams
from tritonq.core.errors import InputError
from tritonq.nn.qtensor import QTensor, checked_scale, checked_zero_point, code_dtype, signed_grid
from tritonq.nn.scaling import Stored, check_finite

_OUT_DTYPES = (None, torch.int8, torch.uint8)


class Requantizing(nn.Module):
    """`scale` and `zero_point` are the output's, can be set, and are in the state dict.

    The output has the input's dtype, and the zero point is in that dtype's terms; unless an observer named the dtype.
    """

    _scale = 1.0
    _zero_point = 0
    _code_dtype: torch.dtype | None = None

    @property
    def scale(self) -> float:
        return self._scale

    @scale.setter
    def scale(self, scale: float) -> None:
        self._scale = checked_scale(scale, f"the scale of {type(self).__name__}")

    @property
    def zero_point(self) -> int:
        return self._zero_point

    @zero_point.setter
    def zero_point(self, zero_point: int) -> None:
        self._zero_point = checked_zero_point(zero_point, self._code_dtype, f"the zero point of {type(self).__name__}")

    def _target(self, x: QTensor) -> tuple[QuantParams, torch.dtype]:
        dtype = self._code_dtype or x.dtype
        return signed_grid(self._scale, self._zero_point, dtype), dtype

    def _calibrate_as(self, module: nn.Module, scale: float | None, zero_point: int | None) -> None:
        """Take `scale` and `zero_point`, or else what the observer on `module` found."""
        if scale is None:
            if zero_point is not None:
                raise InputError("zero_point needs a scale")
            scale, zero_point, self._code_dtype = observed_grid(module)
        self.scale, self.zero_point = scale, zero_point or 0

    def get_extra_state(self) -> Tensor:
        grid = [self._scale, self._zero_point, _OUT_DTYPES.index(self._code_dtype)]
        return torch.tensor(grid, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        scale, zero_point, dtype = state.tolist()
        self._code_dtype = _OUT_DTYPES[int(dtype)]
        self.scale, self.zero_point = scale, zero_point

    def _grid_repr(self) -> str:
        return f"scale={self._scale:g}, zero_point={self._zero_point}"


def observed_grid(module: nn.Module) -> tuple[float, int, torch.dtype]:
    name, observer = type(module).__name__, getattr(module, "activation_post_process", None)
    if not hasattr(observer, "calculate_qparams"):
        raise InputError(f"{name} has no observer of its output (`activation_post_process`); pass scale and zero_point")
    inner: Any = getattr(observer, "activation_post_process", observer)  # fake quantization wraps its observer
    fixed = hasattr(inner, "scale") or not getattr(observer, "observer_enabled", True)
    if not fixed and hasattr(inner, "min_val") and not (inner.min_val.numel() and inner.min_val.isfinite().all()):
        raise InputError(f"the observer of {name} has seen no data; run the model first")
    scale, zero_point = observer.calculate_qparams()  # type: ignore[union-attr]
    dtype = code_dtype(inner.dtype)
    return checked_scale(scale, f"the observed scale of {name}"), checked_zero_point(zero_point, dtype), dtype


def stored_weight(weight: Tensor | QTensor, per_channel: bool = True) -> Stored:
    """The codes and scales of a weight. Floats get symmetric scales. Channels are dimension 0."""
    if isinstance(weight, QTensor):
        return _stored(weight.codes, torch.tensor(weight.scale), torch.tensor(weight.zero_point))
    if not isinstance(weight, Tensor) or not (weight.is_quantized or weight.is_floating_point()):
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise InputError(f"the weight is {found}; it must be a QTensor, a quantized tensor or floats")
    if weight.is_quantized:
        codes = weight.int_repr().to(code_dtype(weight.dtype))
        if weight.qscheme() == torch.per_tensor_affine:
            return _stored(codes, torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point()))
        if weight.q_per_channel_axis() != 0:
            raise InputError(f"the weight's scales go along axis {weight.q_per_channel_axis()}; only 0 is supported")
        return _stored(codes, weight.q_per_channel_scales(), weight.q_per_channel_zero_points())
    check_finite("the module", weight)
    peaks = weight.detach().float().abs().reshape(len(weight) if per_channel else 1, -1).amax(dim=1)
    return _rounded(weight, torch.where(peaks > 1e-30, peaks / 127, 1.0), torch.zeros(1), torch.int8)


def observed_weight(module: Any, config: Any = None, per_channel: bool = True) -> Stored:
    """The codes that torch.ao would give the weight of a reference, QAT or observed module. It changes nothing."""
    weight, observer = module.weight.detach().float(), getattr(module, "weight_fake_quant", None)
    check_finite(type(module).__name__, weight)
    if getattr(module, "weight_qscheme", None) is not None:
        limits = getattr(module, "weight_quant_min", None), getattr(module, "weight_quant_max", None)
        return _rounded(weight, module.weight_scale, module.weight_zero_point, code_dtype(module.weight_dtype), *limits)
    config = config or getattr(module, "qconfig", None)
    if observer is None and config is None:
        return stored_weight(weight, per_channel)
    observer = (config.weight() if observer is None else copy.deepcopy(observer)).to(weight.device)
    observer(weight)
    return _rounded(weight, *observer.calculate_qparams(), code_dtype(observer.dtype))  # type: ignore[call-arg]


def _rounded(
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    dtype: torch.dtype,
    least: int | None = None,
    most: int | None = None,
) -> Stored:
    if scale.numel() not in (1, len(weight)):
        raise InputError(f"the weight has {len(weight)} channels, but {scale.numel()} scales")
    scale, zero_point = (
        each.to(weight.device, torch.float32).view(-1, *[1] * (weight.dim() - 1)) for each in (scale, zero_point)
    )
    steps = (weight.detach().float() * scale.reciprocal()).round() + zero_point
    limits = torch.iinfo(dtype)
    codes = steps.clamp(limits.min if least is None else least, limits.max if most is None else most).to(dtype)
    return _stored(codes, scale, zero_point)


def _stored(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Stored:
    shift = 128 * (codes.dtype == torch.uint8)
    scale, zero_point = (each.to(codes.device).flatten().expand(len(codes)) for each in (scale, zero_point))
    return Stored((codes.short() - shift).to(torch.int8), scale, zero_point.int() - shift)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} is {size!r}; it must be a positive whole number")


def checked_bias(label: str, bias: Any, size: int, device: torch.device, integer: bool = False) -> nn.Parameter | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not (bias.is_floating_point() or (integer and bias.dtype == torch.int32)):
        raise InputError(f"the bias of {label} must be a tensor of floats{' or of int32' if integer else ''}")
    if bias.numel() != size:
        raise InputError(f"the bias of {label} has shape {list(bias.shape)}; it must hold {size} values")
    return nn.Parameter(bias.detach().flatten().to(device, copy=True), requires_grad=False)
