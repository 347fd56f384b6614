"""Real operands for one op, its launches on them, and the check of what those give."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.dispatch import Dispatcher, is_dependent
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.probes import is_same
from tritonq.backends.triton.tiling.configs import MatmulConfig, QuantizeConfig
from tritonq.benchmark import timing
from tritonq.core import reference
from tritonq.core.config import Epilogue, Prologue, Quantizer
from tritonq.tuning_problems import LayerProblem

ROUNDS = 5


class Contest(NamedTuple):
    """`run(config, operand, runner)` launches a candidate, and `is_right` judges what it returns."""

    run: Callable[..., Any]
    operands: list[Tensor]
    is_right: Callable[[Any], bool]


class Trial:
    """Random operands for one layer at one M. They leave the global random state alone."""

    def __init__(self, problem: LayerProblem, m: int) -> None:
        self._device, self._dtype = problem.device, problem.dtype
        self._generator = torch.Generator(problem.device).manual_seed(0)
        self._x = self._normal(m, problem.k).to(problem.dtype)
        multiplier = self._normal(problem.k).mul(0.2).exp() if problem.smoothed else None
        scale = torch.full((1,), 0.05, dtype=torch.float32, device=problem.device) if problem.static else None
        extras = problem.extras
        up = self._normal(m, problem.k).to(problem.dtype) if extras.gate else None
        gain = self._normal(problem.k).to(problem.dtype) if extras.norm else None
        prologue = Prologue(up, gain, None, extras.norm, 1e-5, 0.0, extras.gate) if extras.norm or extras.gate else None
        self._quantizer = Quantizer(
            problem.width, problem.rotate, multiplier, scale, prologue=prologue, block=problem.block
        )
        self._codes, self._x_scale = reference.quantize(self._x, self._quantizer)
        self._weight = self._normal(problem.n, problem.width).mul_(32).clamp_(-127, 127).to(torch.int8)
        weight_scale = self._normal(problem.n).mul(0.2).exp() / (32 * problem.width**0.5)
        bias = self._normal(problem.n).to(problem.dtype) if problem.bias else None
        epilogue = Epilogue(problem.dtype, self._x_scale, weight_scale, bias, activation=extras.activation)
        if extras.x_zero_point:
            epilogue = epilogue._replace(x_zero_point=3, weight_sum=self._weight.sum(dim=1, dtype=torch.int32))
        if extras.weight_zero_point:
            zero_points = self._normal(problem.n).int()
            epilogue = epilogue._replace(weight_zero_point=zero_points, x_sum=self._codes.sum(dim=1, dtype=torch.int32))
        if extras.codes_out:
            epilogue = epilogue._replace(out_dtype=torch.int8, out_scale=0.05, out_zero_point=-3)
        if extras.residual:
            epilogue = epilogue._replace(residual=self._normal(m, problem.n).to(problem.dtype))
        self._epilogue, self._takes_codes = epilogue, extras.codes_in

    def contest(self, op: str) -> Contest:
        if op == "quantize":  # a model's activations are as warm as this one is
            return Contest(self._codes_of, [self._x], self._are_right_codes)
        if op == "linear":
            return Contest(self._layer, self._weights, self._is_right_layer)
        return Contest(self._product, self._weights, self._is_right_product)

    def _codes_of(
        self, config: QuantizeConfig, x: Tensor, runner: launch.Runner = launch.RUNNER
    ) -> tuple[Tensor, Tensor]:
        return quantize(x, self._quantizer, config, runner, is_dependent(x.device, len(x)))

    def _are_right_codes(self, out: tuple[Tensor, Tensor]) -> bool:
        same = torch.equal if self._quantizer.prologue is None else is_same
        return same(out[0], self._codes) and same(out[1], self._x_scale)

    def _layer(self, config: MatmulConfig, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        """Any variant but "quantizing" stands for the two launches, each as it is tuned."""
        if config.variant == "quantizing":
            dependent = is_dependent(self._device, len(self._x))
            return quantize_and_decode(self._x, self._quantizer, weight, self._epilogue, config, runner, dependent)
        codes, scale = Dispatcher(runner).quantize(self._x, self._quantizer)
        return Dispatcher(runner).matmul(codes, weight, self._epilogue._replace(x_scale=scale))

    def _is_right_layer(self, out: Tensor) -> bool:
        """A norm or a gate may move a code or two of a row by a step."""
        steps = 0 if self._quantizer.prologue is None else 2 * 127
        return self._is_right_product(out, steps * float(self._x_scale.max() * self._epilogue.weight_scale.max()))

    def _is_right_product(self, out: Tensor, slack: float = 0.0) -> bool:
        if out.dtype == torch.int8:
            return bool((out.short() - self._expected).abs().max() <= 1) if slack else is_same(out, self._expected)
        return torch.allclose(out, self._expected, rtol=2 * torch.finfo(self._dtype).eps, atol=1e-5 + slack)

    def against_float(self, config: MatmulConfig) -> tuple[float | None, float | None]:
        """Microseconds for the whole int8 layer with its product on `config`, and for the float layer."""

        def layer(weight: Tensor) -> Tensor:
            if not self._takes_codes:
                self._quantize()
            return self._product(config, weight)

        rivals: dict[str, list[timing.Call]] = {
            "int8": [functools.partial(layer, weight) for weight in self._weights],
            "float": self._float_calls(),
        }
        times = timing.measure(rivals, self._device, self._device.type == "cuda", ROUNDS)
        return times["int8"].median_us, times["float"].median_us

    def _quantize(self) -> None:
        Dispatcher().quantize(self._x, self._quantizer._replace(prologue=None))  # the float layer has no norm either

    def _product(self, config: MatmulConfig, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        return matmul(self._codes, weight, self._epilogue, config, runner, is_dependent(self._device, len(self._x)))

    def _reference(self) -> Tensor:
        return reference.matmul(self._codes, self._weight, self._epilogue)

    def _float_calls(self) -> list[timing.Call]:
        floats = (self._weight[:, : self._x.shape[1]] * self._epilogue.weight_scale[:, None]).to(self._dtype)
        return [functools.partial(F.linear, self._x, copy, self._epilogue.bias) for copy in self._cold(floats)]

    @functools.cached_property
    def _expected(self) -> Tensor:
        return self._reference()

    @functools.cached_property
    def _weights(self) -> list[Tensor]:
        return self._cold(self._weight)

    def _cold(self, weight: Tensor) -> list[Tensor]:
        return [weight, *(weight.clone() for _ in range(timing.cold_copies(weight.nbytes, self._device) - 1))]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, device=self._device, generator=self._generator)
