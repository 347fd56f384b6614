"""Race configurations of one op on real operands: compile in parallel, check each output, time with a cold L2."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.matmul import matmul
from tritonq.backends.triton.quantize import quantize
from tritonq.backends.triton.tiling.configs import Config, MatmulConfig
from tritonq.backends.triton.tiling.problem import LayerProblem
from tritonq.benchmark import timing
from tritonq.core import reference
from tritonq.core.config import Epilogue, Prologue, Quantizer
from tritonq.core.errors import TritonqWarning

_ROUNDS = 5


def _near(codes: Tensor, expected: Tensor) -> bool:
    """Equal but for the near-ties that float arithmetic in another order moves by a step."""
    steps = (codes.short() - expected).abs()
    return bool(steps.max() <= 1 and steps.sum() <= 1 + steps.numel() // 1000)


class _Compiler(launch.Runner):
    """Compiles what would be launched."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return super().empty((16,), dtype, device)  # the compiler sees only the dtype and the alignment

    def launch(self, kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
        launch.precompile(kernel, grid, device, *args, **options)


class _Poisoner(launch.Runner):
    """Spoils each output first. The allocator would hand back an earlier candidate's right answer."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        return super().empty(shape, dtype, device).fill_(float("nan") if dtype.is_floating_point else 99)


class Trial:
    """Random operands for one layer at one M. They leave the global random state alone."""

    def __init__(self, problem: LayerProblem, m: int) -> None:
        self._device, self._dtype = problem.device, problem.dtype
        self._generator = torch.Generator(problem.device).manual_seed(0)
        self._x = self._normal(m, problem.k).to(problem.dtype)
        multiplier = self._normal(problem.k).mul(0.2).exp() if problem.smoothed else None
        scale = torch.full((1,), 0.05, dtype=torch.float32, device=problem.device) if problem.static else None
        extras, self.width = problem.extras, problem.width
        up = self._normal(m, problem.k).to(problem.dtype) if extras.gate else None
        gain = self._normal(problem.k).to(problem.dtype) if extras.norm else None
        prologue = Prologue(up, gain, None, extras.norm, 1e-5, 0.0, extras.gate) if extras.norm or extras.gate else None
        self._quantizer = Quantizer(problem.width, problem.rotate, multiplier, scale, prologue=prologue)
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
        self._epilogue, self._takes_codes = epilogue, extras.codes_in

    def race_quantize(self, configs: Sequence[Config]) -> dict[Config, float]:
        def run(config: Any, x: Tensor, runner: launch.Runner = launch.RUNNER) -> tuple[Tensor, Tensor]:
            return quantize(x, self._quantizer, config, runner)

        def is_right(out: tuple[Tensor, Tensor]) -> bool:
            if self._quantizer.prologue is None:
                return torch.equal(out[0], self._codes) and torch.equal(out[1], self._x_scale)
            return _near(out[0], self._codes) and torch.allclose(out[1], self._x_scale, rtol=1e-5, atol=0)

        return self._race(configs, run, [self._x], is_right)  # a model's activations are as warm as this one is

    def race_product(self, configs: Sequence[Config]) -> dict[Config, float]:
        def is_right(out: Tensor) -> bool:
            if out.dtype == torch.int8:
                return _near(out, self._expected)
            return torch.allclose(out, self._expected, rtol=2 * torch.finfo(self._dtype).eps, atol=1e-5)

        return self._race(configs, self._product, self._weights, is_right)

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
        times = timing.measure(rivals, self._device, self._device.type == "cuda", _ROUNDS)
        return times["int8"].median_us, times["float"].median_us

    def _quantize(self) -> None:
        quantize(self._x, self._quantizer._replace(prologue=None))  # the float layer has no norm either

    def _product(self, config: Any, weight: Tensor, runner: launch.Runner = launch.RUNNER) -> Tensor:
        return matmul(self._codes, weight, self._epilogue, config, runner)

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

    def _race(
        self,
        configs: Sequence[Config],
        run: Callable[..., Any],
        operands: list[Tensor],
        is_right: Callable[[Any], bool],
    ) -> dict[Config, float]:
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))  # MLIR, LLVM and ptxas run outside the GIL
        try:
            for config in configs:  # a failure to compile comes up again in the check
                pool.submit(run, config, operands[0], _Compiler())
            pool.shutdown()
        finally:
            pool.shutdown(cancel_futures=True)

        rivals: dict[Config, list[timing.Call]] = {}
        for config in configs:
            try:
                out = run(config, operands[0], _Poisoner())
            except torch.OutOfMemoryError:
                raise
            except launch.BUILD_ERRORS:
                continue
            if is_right(out):
                rivals[config] = [functools.partial(run, config, operand) for operand in operands]
            else:
                warnings.warn(f"{config} gives a wrong result, so it cannot win", TritonqWarning, stacklevel=2)
        times = timing.measure(rivals, self._device, self._device.type == "cuda", _ROUNDS) if rivals else {}
        return {config: time.median_us for config, time in times.items()}
