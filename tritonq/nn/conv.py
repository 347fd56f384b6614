"""The int8 replacements for nn.Conv2d and nn.Conv1d."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq.core import reference
from tritonq.core.config import BLOCK, Window, group_width
from tritonq.core.errors import InputError
from tritonq.core.spec import LayerSpec
from tritonq.nn.layer import Int8Layer
from tritonq.nn.scaling import Scaling, quantize_weight
from tritonq.nn.single import SingleLayer
from tritonq.ops.conv import float_weight
from tritonq.ops.layer import int8_layer

_OPTIONS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
_CHANGEABLE = ("stride", "padding", "dilation", "padding_mode")


def window_of(layer: Any) -> Window:
    """The window of a convolution. That of a Conv1d is one pixel high."""

    def each(values: int | Sequence[int]) -> tuple[int, ...]:
        return (values,) * len(layer.kernel_size) if isinstance(values, int) else tuple(values)

    def pair(values: int | Sequence[int], first: int) -> Any:
        return (first, *each(values))[-2:]

    before = after = each(0 if isinstance(layer.padding, str) else layer.padding)
    if layer.padding == "same":
        totals = [dilation * (size - 1) for dilation, size in zip(each(layer.dilation), layer.kernel_size, strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    steps = (pair(layer.kernel_size, 1), pair(layer.stride, 1), pair(layer.dilation, 1))
    return Window(*steps, pair(before, 0), pair(after, 0), layer.groups, layer.padding_mode)


def _check_options(label: str, options: SimpleNamespace) -> None:
    kind = nn.Conv2d if len(options.kernel_size) == 2 else nn.Conv1d
    try:
        window = window_of(kind(**vars(options), device="meta"))
        if min(*window.stride, *window.dilation) < 1 or min(window.before) < 0:
            raise ValueError("stride and dilation must be positive, and padding must not be negative")
    except (ValueError, TypeError) as error:
        raise InputError(f"{label} cannot take that: {error}") from error


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.stride(3) >= tensor.shape[1] > 1


class _Int8Conv(SingleLayer):
    """Codes are [out, taps * width], where each tap's channels are padded to `group_width`.

    Each image, and each group of it, has its own dynamic scale; under a 1x1 window each pixel does. Groups of 32
    channels or fewer are not rotated. The output is channels-last if the input or the float weight is.
    """

    stored_kind = "conv"
    _FIXED = ("in_channels", "out_channels", "kernel_size", "groups")
    _FLOAT: ClassVar[type[nn.Module]]
    in_channels: int
    out_channels: int
    kernel_size: Any
    groups: int
    _layout: Tensor

    def _build(self, layer: Any, scaling: Scaling) -> None:
        nn.Module.__init__(self)
        if not isinstance(layer, self._FLOAT) or isinstance(layer, Int8Layer):
            raise InputError(
                f"{type(self).__name__} is made from an nn.{self._FLOAT.__name__}, not {type(layer).__name__}"
            )
        for name in (*_OPTIONS, "transposed", "output_padding"):
            setattr(self, name, getattr(layer, name))
        self._window = window_of(layer)
        self._label = f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {self.kernel_size})"
        weight, channels = layer.get_parameter("weight").detach(), self.in_channels // self.groups
        self._width = group_width(channels)
        rotate = scaling.rotate and self._width % BLOCK == 0
        self._store(weight, layer._parameters["bias"], scaling._replace(rotate=rotate, flips=False))
        # It follows `model.to(memory_format=...)`, as the float weight would.
        layout = torch.channels_last if is_channels_last(weight) else torch.contiguous_format
        marker = torch.zeros(1, 2, 1, 2, dtype=torch.int8, device=self.codes.device).to(memory_format=layout)
        self.register_buffer("_layout", marker, persistent=False)
        self._set_optional({})
        self.train(layer.training)

    def to_float(self) -> None:
        like = self._FLOAT(1, 1, self.kernel_size, 1, self.padding, self.dilation, device="meta")
        vars(self)["_reversed_padding_repeated_twice"] = like._reversed_padding_repeated_twice
        self._become(self._FLOAT, {"weight": self.float_parameter()} | self._parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        """A change to an option that the codes do not depend on takes effect, as it does in the float layer."""
        if name == "_conv_forward":
            raise InputError(
                f"{self._label} is int8, so it would ignore a patched _conv_forward; patch before `convert`"
            )
        if name in _CHANGEABLE and "_window" in vars(self):
            options = SimpleNamespace(**{option: getattr(self, option) for option in _OPTIONS} | {name: value})
            _check_options(self._label, options)
            self._window = window_of(options)
            self.input_key = (*self.input_key, None)[:-1]  # a new object, by which plans notice the change
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        spec, rank = self.spec(self._out_dtype(input, self._buffers["codes"])), len(self.kernel_size)
        is_batched = input.dim() != rank + 1
        if (fault := self._fault(input.shape if is_batched else (1, *input.shape))) is not None:
            raise InputError(f"{self._label} got shape {list(input.shape)}, {fault}")
        x = input if is_batched else input[None]
        out = int8_layer(x if rank == 2 else x[:, :, None], self.spec_for(x, spec), self.quantized_weight())
        out = out if rank == 2 else out[:, :, 0]
        return out if is_batched else out[0]

    def _fault(self, shape: Sequence[int]) -> str | None:
        rank, window = len(self.kernel_size), self._window
        if len(shape) != rank + 2 or shape[1] != self.in_channels:
            wanted = f"[batch, {self.in_channels}, {'height, width' if rank == 2 else 'length'}]"
            return f"but takes {wanted}, with or without the batch"
        size = (1, *shape[2:])[-2:]
        if min(size) < 1 or min(window.output(window.padded(size))) < 1:
            return "which is smaller than its window"
        if window.mode in ("reflect", "circular"):
            edge = 1 if window.mode == "reflect" else 0  # torch 2.11 cannot trace a symbolic size less a bool
            if any(max(window.before[i], window.after[i]) > size[i] - edge for i in (0, 1)):
                return f"too small for its {window.mode} padding"
        return None

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The output's shape for a batch of `shape`, or None if the layer cannot take such a batch."""
        if self._fault(shape) is not None:
            return None
        size = self._window.output(self._window.padded((1, *shape[2:])[-2:]))
        return shape[0], self.out_channels, *size[-len(self.kernel_size) :]

    def spec_for(self, x: Tensor, spec: LayerSpec) -> LayerSpec:
        """Add the window to `spec`, and the layout that the output for the batch `x` is to have."""
        channels_last = x.dim() == 4 and (is_channels_last(x) or self._buffers["_layout"].stride(1) == 1)  # type: ignore[union-attr]
        return spec._replace(window=self._window, channels_last=channels_last)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Earlier releases gave a convolution a bias when they folded a BatchNorm into it."""
        if self.bias is None and prefix + "bias" in state_dict and prefix + "codes" in state_dict:
            self._add_bias()
        elif vars(self).get("_bias_is_folded") and not {prefix + "weight", prefix + "codes"}.isdisjoint(state_dict):
            state_dict.setdefault(prefix + "bias", torch.zeros_like(self.bias))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _add_bias(self) -> None:
        super()._add_bias()
        self._bias_is_folded = True

    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel_size

    def _multiplier_shapes(self) -> list[tuple[int, ...]]:
        return [(self.in_channels,)]

    def _depth(self) -> int:
        return self._window.taps * self._width

    def _laid_out(self, weight: Tensor) -> Tensor:
        return F.pad(weight.flatten(2).mT, (0, self._width - weight.shape[1])).flatten(1)

    def _quantized(self, weight: Tensor, multiplier: Tensor | None, mean: Tensor | None) -> tuple[Tensor, Tensor]:
        def for_each_tap(vector: Tensor, padding: float) -> Tensor:
            groups = vector.view(self.groups, -1)
            return F.pad(groups, (0, self._width - groups.shape[1]), value=padding).repeat(1, self._window.taps)

        flip = reference.flip if self.is_rotated else lambda x: x
        matrices = flip(self._laid_out(weight).unflatten(0, (self.groups, -1)))
        multiplier = None if multiplier is None else for_each_tap(multiplier, 1)
        mean = None if mean is None else flip(for_each_tap(mean, 0))
        codes, scales = quantize_weight(matrices, multiplier, self.is_rotated, self._depth(), mean=mean)
        return codes.flatten(0, 1).detach(), scales.flatten().detach()

    def _dequantize(self) -> Tensor:
        filters = float_weight(self.quantized_weight(), self.is_rotated, self._window, self.in_channels)
        return filters.reshape(self.weight_shape()).to(self._like.dtype).contiguous()

    def extra_repr(self) -> str:
        return ", ".join([*(f"{name}={getattr(self, name)!r}" for name in _OPTIONS), self._options_repr()])


class Int8Conv2d(_Int8Conv, nn.Conv2d):  # type: ignore[misc, override]
    """A 2-D convolution with int8 weights that quantizes its input on the fly. Make one with `from_float`."""

    _FLOAT = nn.Conv2d


class Int8Conv1d(_Int8Conv, nn.Conv1d):  # type: ignore[misc, override]
    """`Int8Conv2d` on images that are one pixel high."""

    _FLOAT = nn.Conv1d


def int8_conv_for(layer: nn.Module) -> type[Int8Conv1d | Int8Conv2d]:
    return Int8Conv1d if isinstance(layer, nn.Conv1d) else Int8Conv2d
