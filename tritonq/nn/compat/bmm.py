"""A layer with a weight matrix for each item of the batch, after MegEngine's module of the same name."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.core.errors import InputError
from tritonq.nn.compat.requantizing import Requantizing, check_sizes, checked_bias, observed_weight, stored_weight
from tritonq.nn.layer import Int8Layer
from tritonq.nn.qtensor import QTensor, as_qtensor
from tritonq.nn.scaling import Stored
from tritonq.ops.bmm import bmm

MODES = {"identity": None, "relu": "relu", "sigmoid": "sigmoid", "h_swish": "hardswish"}


class BatchMatMulActivation(Requantizing, Int8Layer):
    """`nonlinear(weight[b] @ x[b] + bias[:, None])`, from codes [batch, in, N] to codes [batch, out, N].

    The bias is added in int32, at the input's scale times the weight's. A float one is rounded to that on each call.
    """

    takes_codes = True

    def __init__(
        self, batch: int, in_features: int, out_features: int, bias: bool = True, nonlinear_mode: str = "identity"
    ) -> None:
        check_sizes(batch=batch, in_features=in_features, out_features=out_features)
        if str(nonlinear_mode).lower() not in MODES:
            raise InputError(f"unknown nonlinear_mode {nonlinear_mode!r}; choose from {', '.join(MODES)}")
        super().__init__()
        self.batch, self.in_features, self.out_features = batch, in_features, out_features
        self.nonlinear_mode = nonlinear_mode.lower()
        self._label = f"BatchMatMulActivation({batch}, {in_features}, {out_features})"
        zeros = Stored(torch.zeros(self.weight_shape(), dtype=torch.int8), torch.ones(batch))
        self._set(zeros, torch.zeros(out_features) if bias else None, zeros.codes.device)

    def set_weight_bias(self, weight: Tensor | QTensor, bias: Tensor | None) -> None:
        """`weight` [batch, out, in] is a QTensor, a quantized tensor of torch's, or floats. `bias` may be int32."""
        self._set(stored_weight(weight, per_channel=False), bias, self.codes.device)

    def _set(self, stored: Stored, bias: Tensor | None, device: torch.device) -> None:
        scale = stored.scale[:, None].expand(-1, self.out_features)
        zero_point = None if stored.zero_point is None else stored.zero_point[:, None].expand_as(scale)
        scaling = self._scaling_of(Stored(stored.codes, scale, zero_point).to(device))
        checked = checked_bias(self._label, bias, self.out_features, device, integer=True)
        self._store(torch.zeros((), dtype=torch.float32, device=device), checked, scaling)

    @classmethod
    def from_float(cls, module: nn.Module, scale: float | None = None, zero_point: int | None = None) -> Self:
        """From a module with a `weight` [batch, out, in], and perhaps a `bias` and a `nonlinear_mode`.

        Pass the output's `scale` and `zero_point`, unless the module has an observer.
        """
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        if not isinstance(module, nn.Module) or not isinstance(weight, Tensor) or weight.dim() != 3:
            raise InputError(f"{type(module).__name__} has no weight [batch, out, in] to make a {cls.__name__} from")
        batch, out_features, in_features = weight.shape
        result = cls(batch, in_features, out_features, bias is not None, getattr(module, "nonlinear_mode", "identity"))
        result._set(observed_weight(module, per_channel=False), bias, weight.device)
        result._calibrate_as(module, scale, zero_point)
        return result

    def forward(self, input: Tensor | QTensor) -> QTensor:
        x = as_qtensor(input, self._label)
        if len(x.shape) != 3 or x.shape[:2] != (self.batch, self.in_features):
            raise InputError(f"{self._label} takes [{self.batch}, {self.in_features}, N], but got {list(x.shape)}")
        self._check_device(x._signed, self.codes)
        (target, dtype), bias = self._target(x), self.bias
        if bias is not None and bias.is_floating_point():
            bias = (bias / (x.scale * self.weight_scale)).round().clamp(-(2**31), 2**31 - 128).int()
        out = bmm(
            F.pad(x._signed.mT, (0, self.codes.shape[2] - self.in_features), value=x._grid.zero_point),
            self.codes,
            x.scale,
            self.weight_scale,
            bias,
            x_zero_point=x._grid.zero_point,
            weight_zero_point=self.weight_zero_point,
            activation=MODES[self.nonlinear_mode],
            out_dtype=torch.int8,
            out_scale=target.scale,
            out_zero_point=target.zero_point,
        )
        return QTensor._of(out.mT.contiguous(), target, dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """An int32 bias and a float one are in different units, so one must not be cast to the other."""
        bias = state_dict.get(prefix + "bias")
        if bias is not None and self.bias is not None and bias.is_floating_point() != self.bias.is_floating_point():
            self.bias = nn.Parameter(torch.zeros_like(self.bias, dtype=bias.dtype), requires_grad=False)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def weight_shape(self) -> tuple[int, ...]:
        return self.batch, self.out_features, self.in_features

    def _laid_out(self, weight: Tensor) -> Tensor:
        return F.pad(weight, (0, -self.in_features % 16))

    def _dequantize(self) -> Tensor:
        steps = self.codes[..., : self.in_features].float()
        steps = steps if self.weight_zero_point is None else steps - self.weight_zero_point[..., None]
        return (steps * self.weight_scale[..., None]).to(self._like.dtype)

    def extra_repr(self) -> str:
        sizes = f"batch={self.batch}, in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, nonlinear_mode={self.nonlinear_mode!r}, {self._grid_repr()}"
