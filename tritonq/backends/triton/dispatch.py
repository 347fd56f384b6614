"""Choose what to launch: the table's configuration, the rule's or a plainer one, whichever first passes its check."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritonq.backends.triton import launch, probes, selfcheck
from tritonq.backends.triton.kernels.activation import activation
from tritonq.backends.triton.kernels.bmm import bmm
from tritonq.backends.triton.kernels.conv import conv
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.experts import experts
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.pixels import pixels
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.kernels.softmax import softmax
from tritonq.backends.triton.kernels.sums import sums
from tritonq.backends.triton.tiling import keys, lookup, rules
from tritonq.backends.triton.tiling.configs import DECODE_ROWS, FEW_ROWS, PLAIN, Config, MatmulConfig
from tritonq.core import reference
from tritonq.core.config import Epilogue, Quantizer, Window, round_up

Result = TypeVar("Result")


class Dispatcher:
    """The steps of `reference`, on the kernels. Where no kernel passes its check, the reference's step runs.

    Keys and rules go by K as the launchers pad it, to a multiple of 16.
    """

    def __init__(self, runner: launch.Runner = launch.RUNNER) -> None:
        self._runner = runner
        self.pixels = functools.partial(self._untuned, pixels)
        self.sums = functools.partial(self._untuned, sums)
        self.activation = functools.partial(self._untuned, activation)
        self.softmax = functools.partial(self._untuned, softmax)

    def quantize(self, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
        gpu, (m, k) = launch.gpu_of(x.device), x.shape
        key, by_rule = keys.quantize_key(gpu, m, k, x.dtype, quantizer), rules.quantize_config(gpu, m, quantizer.width)
        return self._tuned(quantize, key, by_rule, x, quantizer)

    def matmul(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        gpu, m, n, k = launch.gpu_of(x.device), len(x), len(weight), round_up(x.shape[1], 16)
        key, by_rule = keys.matmul_key(gpu, m, n, k, epilogue), rules.matmul_config(gpu, m, n, k)
        return self._tuned(matmul, key, by_rule, x, weight, epilogue)

    def in_one_launch(self, x: Tensor, quantizer: Quantizer, weight: Tensor, epilogue: Epilogue) -> Tensor | None:
        """The quantize and the matmul together where a tuning table has chosen that, else None."""

        def run(config: MatmulConfig) -> Tensor | None:
            if config.variant != "quantizing":
                return None
            return quantize_and_decode(x, quantizer, weight, epilogue, config, self._runner, is_dependent(x.device, m))

        gpu, (m, k) = launch.gpu_of(x.device), x.shape
        if m > keys.BUCKETS["linear"][-1]:
            return None
        return _run_best(x.device, keys.linear_key(gpu, m, k, x.dtype, quantizer, len(weight), epilogue), None, run)

    def experts(self, x: Tensor, weight: Tensor, index: Tensor, epilogue: Epilogue) -> Tensor:
        gpu, sizes = launch.gpu_of(x.device), (len(index), len(weight), weight.shape[1], round_up(weight.shape[2], 16))
        key, by_rule = keys.experts_key(gpu, *sizes, epilogue), rules.experts_config(gpu, *sizes)
        return self._tuned(experts, key, by_rule, x, weight, index, epilogue)

    def bmm(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        gpu, (batch, m, k) = launch.gpu_of(x.device), x.shape
        key = keys.bmm_key(gpu, batch, m, weight.shape[1], round_up(k, 16), epilogue)
        by_rule = rules.batched_config(gpu, key.detail("batch"), key.m, key.n, key.k)
        return self._tuned(bmm, key, by_rule, x, weight, epilogue)

    def conv(self, x: Tensor, weight: Tensor, window: Window, epilogue: Epilogue, channels_last: bool) -> Tensor:
        gpu, groups, (rows, columns) = launch.gpu_of(x.device), x.shape[1], window.output(x.shape[2:4])
        m, n, k = len(x) * rows * columns, len(weight) // groups, round_up(weight.shape[1], 16)
        key = keys.conv_key(gpu, m, n, k, window, channels_last, epilogue)
        by_rule = rules.conv_config(gpu, groups, m, n, k, channels_last, epilogue.residual is not None)
        return self._tuned(conv, key, by_rule, x, weight, window, epilogue, channels_last)

    def _tuned(self, launcher: Callable[..., Result], key: keys.Key, by_rule: Config, x: Tensor, *args: Any) -> Result:
        def run(config: Config) -> Result:
            if not isinstance(config, MatmulConfig) or (key.op == "matmul" and config.variant in FEW_ROWS):
                return launcher(x, *args, config, self._runner, dependent=is_dependent(x.device, len(x)))
            return launcher(x, *args, config, self._runner)

        out = _run_best(x.device, key, by_rule, run)
        return getattr(reference, key.op)(x, *args) if out is None else out

    def _untuned(self, launcher: Callable[..., Result], x: Tensor, *args: Any) -> Result:
        if may_run(x.device, launcher.__name__):
            return launcher(x, *args, runner=self._runner)
        return getattr(reference, launcher.__name__)(x, *args)


def may_run(device: torch.device, kind: str) -> bool:
    """Whether that kind of kernel passes the self-check. The test suite vouches for the interpreter."""
    return device.type != "cuda" or selfcheck.passes(launch.gpu_of(device), device, kind)


def is_dependent(device: torch.device, m: int) -> bool:
    """Whether the launches for `m` rows are dependent ones."""
    return m <= DECODE_ROWS and launch.gpu_of(device).has_dependent_launch and may_run(device, probes.DEPENDENT)


def _run_best(device: torch.device, key: keys.Key, by_rule: Config | None, run: Callable[..., Result]) -> Result | None:
    """`run` with the first configuration that may run, or None if none may. A bad entry never stops inference."""
    entry = lookup.find(launch.gpu_of(device), key)
    if entry is not None and may_run(device, probes.kind_of(key.op, entry.config)):
        try:
            return run(entry.config)
        except torch.OutOfMemoryError:
            raise
        except launch.BUILD_ERRORS as error:
            lookup.discard(launch.gpu_of(device), key, error)
    plainer = (by_rule._replace(split_k=1), PLAIN) if isinstance(by_rule, MatmulConfig) else ()
    for config in (by_rule, *plainer):
        if config is not None and may_run(device, probes.kind_of(key.op, config)):
            return run(config)
    return None
