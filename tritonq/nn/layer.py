"""What every layer with int8 weights shares: its buffers, and how they behave under casts, copies and loads."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tritonq import reference
from tritonq.config import BLOCK, FLOAT_DTYPES, Quantizer, max_depth, round_up
from tritonq.errors import InputError
from tritonq.nn.weight import FloatWeight
from tritonq.tuning.problem import Problem

#: The widest input whose padded rows cannot overflow int32.
MAX_IN_FEATURES = max_depth() // BLOCK * BLOCK

#: Weights are quantized this many at a time, which bounds the fp32 scratch memory. A GPU takes more, to fill it.
_CHUNK = 1 << 18

_OPTIONAL = ("multiplier", "input_scale")


def check_finite(label: str, weight: Tensor) -> None:
    if not (weight.amin().isfinite() and weight.amax().isfinite()):
        raise InputError(f"the weight of {label} holds NaN or infinity")


def positive(label: str, value: Tensor | float | None, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """An fp32 copy of a multiplier or a scale."""
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach().to(device, torch.float32, copy=True).contiguous()
    tensor = tensor.reshape(shape) if shape == (1,) and tensor.numel() == 1 else tensor
    if tensor.shape != shape or not ((tensor > 0) & tensor.isfinite()).all():
        raise InputError(f"{label} must be {'x'.join(map(str, shape))} positive finite values")
    return tensor


def quantize_weight(weight: Tensor, multiplier: Tensor | None, rotate: bool) -> tuple[Tensor, Tensor]:
    """Codes and scales of `(weight / multiplier) @ H`, for matrices [G, N, K]: the input's quantizer, inverted.

    It is the reference's, so that a model converts to the same codes on every device and back end.
    """
    count, n, k = weight.shape
    width = round_up(k, BLOCK)
    codes = torch.empty((count, n, width), dtype=torch.int8, device=weight.device)
    scales = torch.empty((count, n), dtype=torch.float32, device=weight.device)
    step = max(_CHUNK * (64 if weight.is_cuda else 1) // width, 1)
    for group in range(count):
        inverse = None if multiplier is None else multiplier.expand(count, k)[group].reciprocal()
        for start in range(0, n, step):
            rows = (group, slice(start, start + step))
            codes[rows], scales[rows] = reference.quantize(weight[rows], Quantizer(width, rotate, inverse))
    return codes, scales


class Int8Layer(nn.Module):
    """Scales stay fp32 when the module is cast.

    Buffers:
        codes: int8: the weights, smoothed and rotated, with the inputs last and padded to a multiple of 64.
        weight_scale: fp32, one for each output.
        multiplier: fp32, the SmoothQuant factor on each input, or None.
        input_scale: fp32 [1], the static scale of the smoothed and rotated input, or None for dynamic scales.
        rotation: int32 []: the Hadamard block size, or 0 for none.
    """

    codes: Tensor
    weight_scale: Tensor
    multiplier: Tensor | None
    input_scale: Tensor | None
    rotation: Tensor
    bias: Any
    _like: Tensor  # follows the model's float dtype, and stays on the device that runs the layer when it is offloaded
    _label: str
    _rotate: bool
    _read_by_model = False

    def _store(
        self,
        weight: Tensor,
        bias: nn.Parameter | None,
        quantized: tuple[Tensor, Tensor],
        multiplier: Tensor | None,
        input_scale: Tensor | None,
        rotate: bool,
    ) -> None:
        self._rotate = rotate
        self.register_buffer("codes", quantized[0])
        self.register_buffer("weight_scale", quantized[1])
        self.register_buffer("rotation", torch.tensor(BLOCK * rotate, dtype=torch.int32, device=weight.device))
        self.register_buffer("_like", weight.new_zeros(()), persistent=False)
        # Last, as torch.export miscounts the buffers that follow one which is None.
        self.register_buffer("multiplier", multiplier)
        self.register_buffer("input_scale", input_scale)
        self.register_parameter("bias", bias)

    def _check_weight(self, weight: Tensor, depth: int) -> None:
        if weight.numel() == 0 or depth > MAX_IN_FEATURES:
            raise InputError(
                f"{self._label} needs an output and 1 to {MAX_IN_FEATURES} inputs, for int32 to hold a sum"
            )
        check_finite(self._label, weight)

    def _out_dtype(self, x: Tensor, codes: Tensor) -> torch.dtype:
        """The input's, or autocast's. It checks that the layer can take the input's dtype and device."""
        device = x.device
        if x.dtype not in FLOAT_DTYPES:
            raise InputError(f"{self._label} takes float32, float16 or bfloat16, but got {x.dtype}")
        if device != codes.device:
            raise InputError(f"{self._label} is on {codes.device}, but its input is on {device}")
        autocast = not x.is_meta and torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if autocast else x.dtype

    def _shape(self) -> tuple[int, ...]:
        """Of the float weight, with the outputs before the inputs."""
        raise NotImplementedError

    def _problem(self) -> Problem:
        raise NotImplementedError

    def _dequantize(self) -> Tensor:
        raise NotImplementedError

    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear(x, weight, bias)` in int8. Only a linear layer has it."""
        raise NotImplementedError

    def _stands_for(self, weight: Tensor) -> bool:
        """Whether the codes are this float weight's."""
        return False

    @property
    def weight(self) -> Any:
        """A read-only stand-in with the float weight's shape, dtype and device."""
        return FloatWeight.of(self, self._like.expand(self._shape()), self._dequantize, None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight":
            super().register_parameter(name, param)
        elif param is None or not self._stands_for(param):  # assigning to `.weight` arrives here, as in `tie_weights`
            raise InputError(
                f"{self._label} is int8, so its weight cannot be replaced or tied; do that before `convert`"
            )

    def reset_parameters(self) -> None:
        raise InputError(f"{self._label} is int8, so its weight cannot be initialised again")

    def _options_repr(self) -> str:
        options = f"bias={self.bias is not None}, smoothed={self.multiplier is not None}, rotate={self._rotate}"
        return options + ("" if self.input_scale is None else ", static=True")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts of a parent arrive here. Codes and scales follow a move, but keep their dtype and their bits."""
        fixed = [buffer for name, buffer in self._buffers.items() if name != "_like"]

        def keep_dtype(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            undo = result.dtype != tensor.dtype and any(tensor is kept for kept in fixed)
            return tensor.to(result.device) if undo else result

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Codes mean nothing without the rotation and the multiplier that they were made with, so those come along."""
        rotation = state_dict.get(prefix + "rotation")
        block = None if rotation is None or rotation.is_meta else int(rotation)
        if block not in (None, 0, BLOCK):
            raise InputError(f"{prefix}rotation is {block}; this version of tritonq rotates in blocks of {BLOCK}")
        for name in _OPTIONAL:
            if self._buffers[name] is None and (value := state_dict.get(prefix + name)) is not None:
                if tuple(value.shape) not in ([(1,)] if name == "input_scale" else self._multiplier_shapes()):
                    raise InputError(f"{prefix}{name} has shape {list(value.shape)}, which {self._label} cannot take")
                self._buffers[name] = torch.ones_like(value, dtype=torch.float32, device=self.codes.device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if block is not None:
            self._rotate = block > 0

    def _multiplier_shapes(self) -> list[tuple[int, ...]]:
        return [self._shape()[-1:]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _OPTIONAL:  # pickles from before static scales lack theirs
            self._buffers.setdefault(name, None)
