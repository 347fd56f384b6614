"""Choose what to launch: the table's configuration, the rule's or a plainer one, whichever first passes its check."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tritonq.backends.protocol import Form
from tritonq.backends.triton import launch, probes, records, selfcheck
from tritonq.backends.triton.kernels.activation import activation
from tritonq.backends.triton.kernels.attention import Operands, attention
from tritonq.backends.triton.kernels.bmm import bmm
from tritonq.backends.triton.kernels.conv import conv
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.experts import experts
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.norm import add_norm
from tritonq.backends.triton.kernels.pixels import pixels
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.kernels.softmax import softmax
from tritonq.backends.triton.kernels.sums import sums
from tritonq.backends.triton.kernels.turn import turn
from tritonq.backends.triton.steps import Step, attention_step, reference_of
from tritonq.backends.triton.tiling import keys, lookup, rules
from tritonq.backends.triton.tiling.configs import DECODE_ROWS, FEW_ROWS, PLAIN, Config, MatmulConfig, QuantizeConfig
from tritonq.core.attention import Attention
from tritonq.core.config import Epilogue, Quantizer, Window, round_up
from tritonq.core.spec import Norm

Result = TypeVar("Result")

#: What a quantize falls back on. It holds little in registers, whatever the width.
_PLAIN_QUANTIZE = QuantizeConfig(1, 1024, 4, resident=False)


def _passes(device: torch.device, step: Step) -> bool:
    """Whether its binaries compile and pass the self-check. The test suite vouches for the interpreter."""
    return device.type != "cuda" or selfcheck.allows(launch.gpu_of(device), device, step)


class Dispatcher:
    """The steps of `reference`, on the kernels. Where no kernel passes its check, the reference's step runs.

    Keys and rules go by K as the launchers pad it, to a multiple of 16.
    """

    def __init__(
        self, runner: launch.Runner = launch.RUNNER, allows: Callable[[torch.device, Step], bool] = _passes
    ) -> None:
        self._runner, self._allows = runner, allows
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
            options = {"config": config, "dependent": is_dependent(x.device, m)}
            return self._try(probes.kind_of("linear", config), quantize_and_decode, x, *rest, **options)

        gpu, (m, k), rest = launch.gpu_of(x.device), x.shape, (quantizer, weight, epilogue)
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

    def add_norm(self, x: Tensor, norm: Norm | None, scale: float, residual: Tensor | None) -> Tensor:
        dependent = is_dependent(x.device, x.shape[:-1].numel())
        return self._untuned(add_norm, x, norm, scale, residual, dependent=dependent)

    def turn(self, qkv: Tensor, spec: Attention, cos: Tensor | None, sin: Tensor | None) -> Tensor:
        tables = (None if table is None else table.contiguous() for table in (cos, sin))
        return self._untuned(turn, qkv.contiguous(), records.mapped(launch.readable, spec), *tables)

    def attention(self, qkv: Tensor, spec: Attention, operands: Operands) -> Tensor:
        """Ask `may_attend` first. If the kernel may not run, the model's own attention is faster than the reference."""
        return attention(qkv, spec, operands, self._runner, is_dependent(qkv.device, 1))

    def _tuned(self, launcher: Callable[..., Result], key: keys.Key, by_rule: Config, x: Tensor, *args: Any) -> Result:
        def run(config: Config) -> Result | None:
            options: dict[str, Any] = {"config": config}
            if not isinstance(config, MatmulConfig) or (key.op == "matmul" and config.variant in FEW_ROWS):
                options["dependent"] = is_dependent(x.device, len(x))
            return self._try(probes.kind_of(key.op, config), launcher, x, *args, **options)

        out = _run_best(x.device, key, by_rule, run)
        return reference_of(launcher)(x, *args) if out is None else out

    def _untuned(self, launcher: Callable[..., Result], x: Tensor, *args: Any, **options: Any) -> Result:
        out = self._try(launcher.__name__, launcher, x, *args, **options)
        return reference_of(launcher)(x, *args) if out is None else out

    def _try(self, kind: str, launcher: Callable[..., Result], x: Tensor, *args: Any, **options: Any) -> Result | None:
        """The launcher's result, or None if it may not run."""
        is_allowed = self._allows(x.device, Step(kind, launcher, (x, *args), tuple(options.items())))
        return launcher(x, *args, runner=self._runner, **options) if is_allowed else None


def may_run(device: torch.device, kind: str) -> bool:
    """Whether that kind of kernel, or that way to launch, passes its probe."""
    device = launch.meant(device)
    return device.type != "cuda" or selfcheck.passes(launch.gpu_of(device), device, kind)


def may_attend(device: torch.device, spec: Attention, form: Form, dtype: torch.dtype) -> bool:
    return _passes(device, attention_step(spec, form, dtype, is_dependent(device, 1)))


def is_dependent(device: torch.device, m: int) -> bool:
    """Whether the launches for `m` rows are dependent ones."""
    return m <= DECODE_ROWS and launch.gpu_of(device).has_dependent_launch and may_run(device, probes.DEPENDENT)


def _run_best(
    device: torch.device, key: keys.Key, by_rule: Config | None, run: Callable[..., Result | None]
) -> Result | None:
    """The first result of `run` that is not None, from the best configuration to the plainest."""
    if (entry := lookup.find(launch.gpu_of(device), key)) is not None:
        try:
            if (out := run(entry.config)) is not None:
                return out
        except torch.OutOfMemoryError:
            raise
        except launch.BUILD_ERRORS as error:  # a bad entry never stops inference
            lookup.discard(launch.gpu_of(device), key, error)
    if by_rule is None:
        return None
    plainer = (by_rule._replace(split_k=1), PLAIN) if isinstance(by_rule, MatmulConfig) else (_PLAIN_QUANTIZE,)
    return next((out for out in map(run, (by_rule, *plainer)) if out is not None), None)
