"""Trials of the int8 products other than the plain matmul."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.bmm import bmm
from tritonq.backends.triton.kernels.conv import conv
from tritonq.backends.triton.kernels.experts import experts
from tritonq.backends.triton.kernels.pixels import pixels
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.keys import Key
from tritonq.benchmark import timing
from tritonq.core import reference
from tritonq.core.config import Quantizer, group_width
from tritonq.tuner.trial import Trial
from tritonq.tuning_problems import BmmProblem, ConvProblem, ExpertsProblem, Problem

#: For all the copies of a layer of experts that keep L2 cold.
_MOST_EXPERT_BYTES = 2 << 30


class _Stacked(Trial):
    """With a matrix for each of several experts or items. Their float versions have no one implementation."""

    def _stack(self, count: int, per_row: bool) -> None:
        self._weight = torch.stack([self._weight.roll(shift, dims=1) for shift in range(count)])
        names = ["weight_scale", "bias", "weight_sum", "weight_zero_point", *["x_scale", "x_sum"] * per_row]
        vectors = {name: getattr(self._epilogue, name) for name in names}
        stacked = {name: vector.repeat(count, 1) for name, vector in vectors.items() if vector is not None}
        self._epilogue = self._epilogue._replace(**stacked)

    def against_float(self, config: MatmulConfig) -> tuple[None, None]:
        return None, None


class ExpertsTrial(_Stacked):
    """Slots that are routed at random, each with a row of its own."""

    def __init__(self, problem: ExpertsProblem, slots: int) -> None:
        super().__init__(problem.layer, slots)
        self._index = torch.randint(problem.experts, (slots,), device=self._device, generator=self._generator)
        self._stack(problem.experts, per_row=False)

    def _product(self, config: MatmulConfig, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        return experts(self._codes, weight, self._index, self._epilogue, config, runner)

    def _reference(self) -> Tensor:
        return reference.experts(self._codes, self._weight, self._index, self._epilogue)

    def _cold(self, weight: Tensor) -> list[Tensor]:
        read = weight[0].nbytes * min(len(self._index), len(weight))  # few slots read few experts
        copies = min(timing.cold_copies(read, self._device), max(_MOST_EXPERT_BYTES // weight.nbytes, 1))
        return [weight, *(weight.clone() for _ in range(copies - 1))]


class BmmTrial(_Stacked):
    def __init__(self, problem: BmmProblem, m: int) -> None:
        super().__init__(problem.layer._replace(multiple=16), m)
        self._codes = self._codes.repeat(problem.batch, 1, 1)
        self._stack(problem.batch, per_row=True)

    def _product(self, config: MatmulConfig, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        return bmm(self._codes, weight, self._epilogue, config, runner)

    def _reference(self) -> Tensor:
        return reference.bmm(self._codes, self._weight, self._epilogue)


class ConvTrial(Trial):
    """Images of up to 64x64 output pixels, with about `m` of those in all."""

    def __init__(self, problem: ConvProblem, m: int) -> None:
        layer, window, self._channels_last = problem
        width, groups = group_width(layer.k), window.groups
        super().__init__(layer._replace(n=layer.n * groups, k=window.taps * width, rotate=False, multiple=16), 1)
        area = min(m, 4096)
        height = 1 if window.kernel[0] == 1 < window.kernel[1] else 1 << (math.isqrt(area).bit_length() - 1)
        outs = height, area // height
        size = [(outs[i] - 1) * window.stride[i] + window.dilation[i] * (window.kernel[i] - 1) + 1 for i in (0, 1)]
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        self._window = window._replace(before=(0, 0), after=(0, 0))
        self._x = self._normal(m // area, groups * layer.k, *size).to(layer.dtype, memory_format=layout)
        multiplier = self._normal(groups * layer.k).mul(0.2).exp() if layer.smoothed else None
        self._quantizer = Quantizer(width, layer.rotate, multiplier, self._quantizer.scale)
        self._codes, scales = reference.pixels(self._x, self._quantizer, self._window)
        assert scales is not None
        x_sum = None if self._epilogue.x_sum is None else reference.window_sums(self._codes, self._window)
        self._epilogue = self._epilogue._replace(x_scale=scales, x_sum=x_sum, residual=None)
        if layer.extras.residual:
            self._epilogue = self._epilogue._replace(residual=self._reference().to(layer.dtype))

    def _product(self, config: MatmulConfig, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        return conv(self._codes, weight, self._window, self._epilogue, self._channels_last, config, runner)

    def _reference(self) -> Tensor:
        return reference.conv(self._codes, self._weight, self._window, self._epilogue, self._channels_last)

    def _quantize(self) -> None:
        pixels(self._x, self._quantizer, self._window)

    def _float_calls(self) -> list[timing.Call]:
        window, channels = self._window, self._x.shape[1] // self._window.groups
        filters = self._normal(len(self._weight), *window.kernel, channels).to(self._dtype).permute(0, 3, 1, 2)
        options = (window.stride, 0, window.dilation, window.groups)
        copies = self._cold(filters if self._channels_last else filters.contiguous())
        return [functools.partial(F.conv2d, self._x, copy, self._epilogue.bias, *options) for copy in copies]


_TRIALS: dict[str, Callable[..., Trial]] = {"experts": ExpertsTrial, "bmm": BmmTrial, "conv": ConvTrial}


def trial_of(problem: Problem, key: Key) -> Trial:
    return _TRIALS[key.op](problem, key.m) if key.op in _TRIALS else Trial(problem.layer, key.m)
