"""A small, hard input for each kind of kernel, and its comparison with the reference, which runs on the CPU.

Sizes are ragged, K takes more steps than a pipeline has buffers, codes reach -128, and outputs start out spoilt. Scales
are powers of two, so that a product must be equal to the last bit.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tritonq.backends.protocol import Form
from tritonq.backends.triton import launch, replay
from tritonq.backends.triton.kernels.activation import activation
from tritonq.backends.triton.kernels.bmm import bmm
from tritonq.backends.triton.kernels.conv import conv
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.dependent import late_copy_kernel
from tritonq.backends.triton.kernels.experts import experts
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.norm import add_norm
from tritonq.backends.triton.kernels.pixels import pixels
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.kernels.softmax import softmax
from tritonq.backends.triton.kernels.sums import sums
from tritonq.backends.triton.kernels.turn import turn
from tritonq.backends.triton.steps import Step, attention_step, wrong_values
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import FEW_ROWS, GLUON, ONE_TO_AN_SM, PLAIN, RISKY, Config, MatmulConfig
from tritonq.backends.triton.tiling.gpu import INTERPRETER, Gpu
from tritonq.core import reference
from tritonq.core.attention import Attention
from tritonq.core.config import WIDE_BLOCK, Epilogue, Prologue, Quantizer, QuantParams, Window
from tritonq.core.spec import Norm

#: Two kinds that are ways to launch. The others are kernels, or the variants that `kind_of` names.
DEPENDENT, REPLAY = "dependent launch", "cached launch"

#: What a kernel gave, and what it should have.
Pairs = Iterator[tuple[Tensor, Tensor]]

_WIDE = MatmulConfig("grouped", 128, 128, 64, 8, 3)
_NARROW = MatmulConfig("decode", 16, 64, 128, 4, 3)
_SPLIT = _NARROW._replace(split_k=2)
_BATCHED = (PLAIN, _WIDE, _NARROW._replace(variant="grouped"))
_N, _K = 296, 832
_WINDOW = Window((3, 2), (2, 1), (1, 2), (1, 1), (1, 1))

#: The trips to L2, one after another, that hold the GPU back while the host queues a chain of launches.
_IDLE_ROUNDS = 100_000


def kind_of(op: str, config: Config) -> str:
    """Such as "matmul split". Products other than the matmul have fewer variants."""
    if not isinstance(config, MatmulConfig):
        return op
    if config == PLAIN:
        return f"{op} plain"
    if op in ("matmul", "linear"):
        return "matmul split" if config.variant not in RISKY and config.split_k > 1 else f"matmul {config.variant}"
    return "experts decode" if (op, config.variant) == ("experts", "decode") else f"{op} grouped"


class _Probes:
    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu, self._generator = device, launch.gpu_of(device), torch.Generator().manual_seed(0)
        self._runs = 1 if self._gpu == INTERPRETER else 4  # a race may not show at once

    def quantize(self) -> Pairs:
        x, plain = self._floats(70, 1000), Quantizer(1024, True, self._powers(1000))
        normed = plain._replace(prologue=Prologue(None, self._floats(1000), norm="rms", eps=1e-5))
        yield from self._both(quantize, x, normed, config=rules.quantize_config(self._gpu, 70, 1024))
        gated = plain._replace(prologue=Prologue(x[3:6], gate="silu"), block=WIDE_BLOCK)
        yield from self._both(quantize, x[:3], gated, config=rules.quantize_config(self._gpu, 3, 1024))

    def pixels(self) -> Pairs:
        for window in (_WINDOW, Window((1, 1))):
            yield from self._both(pixels, self._floats(2, 70, 9, 11), Quantizer(128, True, self._powers(70)), window)

    def sums(self) -> Pairs:
        yield from self._both(sums, self._codes(2, 1, 9, 11, 80), -3, _WINDOW)

    def activation(self) -> Pairs:
        yield from self._both(activation, self._codes(70, 99), QuantParams(0.125, 3), QuantParams(0.25), "relu", 0.0)

    def softmax(self) -> Pairs:
        yield from self._both(softmax, self._codes(70, 99), QuantParams(0.125, 3), QuantParams(2**-8, -128))

    def matmul(self, config: MatmulConfig) -> Pairs:
        m = 13 if config.variant in FEW_ROWS else 150
        if config.variant in ONE_TO_AN_SM:  # more tiles than programs
            m += config.block_m * (self._gpu.sm_count // 2)
        epilogue = self._epilogue((m,), (_N,))._replace(residual=self._floats(m, _N))
        yield from self._both(matmul, self._codes(m, _K), self._codes(_N, _K), epilogue, config=config)

    def experts(self, config: MatmulConfig) -> Pairs:
        slots = 12 if config.variant == "decode" else 150
        x, weight, index = self._codes(slots // 2, _K), self._codes(3, 72, _K), self._codes(slots).long() % 4
        yield from self._both(experts, x, weight, index, self._epilogue((len(x),), (3, 72)), config=config)

    def bmm(self, config: MatmulConfig) -> Pairs:
        x, weight = self._codes(2, 70, _K), self._codes(2, 72, _K)
        yield from self._both(bmm, x, weight, self._epilogue((2, 70), (2, 72)), config=config)

    def conv(self, config: MatmulConfig) -> Pairs:
        x, weight = self._codes(2, 1, 11, 13, 80), self._codes(72, _WINDOW.taps * 80)
        yield from self._both(conv, x, weight, _WINDOW, self._epilogue((2, 1), (72,)), True, config=config)

    def chain(self, config: MatmulConfig, dependent: bool = False, replayed: bool = False) -> Pairs:
        """Layers back to back, each of which reads the output of the one before and reuses its scratch memory."""
        x, quantizer, weight = self._floats(13, _K), Quantizer(_K, True), self._codes(_K, _K)
        epilogue = Epilogue(torch.float16, 1.0, self._powers(_K) / 4096)
        out, on_weight, on_epilogue = self._moved((x, weight, epilogue))

        def layer(x: Tensor, runner: launch.Runner) -> Tensor:
            if config.variant == "quantizing":
                return quantize_and_decode(x, quantizer, on_weight, on_epilogue, config, runner)
            codes, scale = quantize(x, quantizer, rules.quantize_config(self._gpu, 13, _K), runner, dependent)
            return matmul(codes, on_weight, on_epilogue._replace(x_scale=scale), config, runner, dependent)

        fixed, again = (on_weight, on_epilogue.weight_scale), None
        if replayed:
            recorder = replay.Recorder((out.clone(), *fixed))
            again = recorder.replay(layer(recorder.inputs[0], recorder))  # type: ignore[arg-type]
        if dependent:
            layer(out, launch.RUNNER)  # so that no launch of the chain waits for the compiler
            out = self._late_copy(out)
        for _ in range(1 + self._runs):  # nothing waits for the GPU in between
            out = layer(out, launch.RUNNER) if again is None else again([part.data_ptr() for part in (out, *fixed)])
        for _ in range(1 + self._runs):
            codes, scale = reference.quantize(x, quantizer)
            x = reference.matmul(codes, weight, epilogue._replace(x_scale=scale))
        yield out, x

    def _late_copy(self, x: Tensor) -> Tensor:
        """A copy that holds NaN until long after the next launch has started, so one that does not wait goes wrong.

        The launches after that one pile up meanwhile, and then overlap as they do in a CUDA graph.
        """
        out, idle = torch.full_like(x, torch.nan), x.new_zeros(1, dtype=torch.int32)
        arguments = x, out, idle, _IDLE_ROUNDS, x.numel(), True
        launch.launch(late_copy_kernel, (1,), x.device, *arguments, launch_pdl=True, enable_fp_fusion=False)
        return out

    def _both(self, launcher: Callable[..., Any], *args: Any, **options: Any) -> Pairs:
        expected, moved = getattr(reference, launcher.__name__)(*args), self._moved(args)
        for _ in range(self._runs):
            actual = launcher(*moved, **options, runner=launch.Poisoner())
            yield from zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]

    def _moved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._moved, value))
        return value.to(self._device) if isinstance(value, Tensor) else value

    def _epilogue(self, rows: tuple[int, ...], columns: tuple[int, ...]) -> Epilogue:
        return Epilogue(torch.float16, self._powers(*rows), self._powers(*columns) / 4096, self._floats(*columns))

    def _codes(self, *shape: int) -> Tensor:
        return torch.randint(-128, 128, shape, dtype=torch.int8, generator=self._generator)

    def _powers(self, *shape: int) -> Tensor:
        return (self._codes(*shape) % 3).float().exp2()

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, generator=self._generator).pow(3).half()


def _table(gpu: Gpu) -> dict[str, list[Callable[[_Probes], Pairs]]]:
    table = {name: [getattr(_Probes, name)] for name in ("quantize", "pixels", "sums", "activation", "softmax")}
    large = _WIDE._replace(block_n=256, block_k=128, num_stages=4)
    large = rules.deepest_pipeline(large._replace(variant="persistent"), gpu, gpu.shared_memory) or _WIDE
    for op, probe, configs in (
        ("matmul", _Probes.matmul, (PLAIN, _WIDE, _NARROW, _NARROW._replace(block_m=64), _SPLIT)),
        ("matmul", _Probes.matmul, [MatmulConfig("grouped", 64, 128, 64, 4, 3, split_k=3)]),
        ("matmul", _Probes.matmul, [large._replace(variant=variant) for variant in ("persistent", *GLUON)]),
        ("matmul", _Probes.chain, [tile._replace(variant="quantizing") for tile in (_NARROW, _SPLIT)]),
        ("experts", _Probes.experts, (*_BATCHED, _NARROW)),
        ("bmm", _Probes.bmm, _BATCHED),
        ("conv", _Probes.conv, _BATCHED),
    ):
        for config in configs:
            if config.fits(gpu, 1, _K):
                table.setdefault(kind_of(op, config), []).append(functools.partial(probe, config=config))
    if gpu.has_dependent_launch:
        table[DEPENDENT] = [functools.partial(_Probes.chain, config=_NARROW, dependent=True)]
    table[REPLAY] = [functools.partial(_Probes.chain, config=PLAIN, replayed=True)]
    return table


def _steps() -> dict[str, list[Step]]:
    """The kinds whose results are not exact. They are tried on random inputs, as a model's own steps are."""
    vector, x = (
        torch.empty(64, dtype=torch.float16, device="meta"),
        torch.empty(3, 64, dtype=torch.float16, device="meta"),
    )
    norm, rotary = Norm("rms", 64, 1e-5, vector), (64, torch.float16)
    spec = Attention(6, 2, 64, 0.125, query_norm=norm, key_norm=norm)
    forms = Form("static", rotary=rotary, mask=torch.bool), Form("paged", is_int8=True, rotary=rotary)
    qkv, table = vector.new_empty((2, 3, spec.inputs)), x[None]
    return {
        "turn": [Step("turn", turn, (qkv, spec, table, table)).described()],
        "attention": [attention_step(spec, form, torch.float16, False) for form in forms],
        "add_norm": [Step("add_norm", add_norm, (x, norm, 0.5, x)).described()],
    }


def kinds(gpu: Gpu) -> list[str]:
    return [*_table(gpu), *_steps()]


def fault(kind: str, device: torch.device) -> str | None:
    """How `kind` differs from the reference, if it does."""
    if (steps := _steps().get(kind)) is not None:
        return next(filter(None, (step.fault(device) for step in steps)), None)
    for probe in _table(launch.gpu_of(device))[kind]:
        for actual, expected in probe(_Probes(device)):
            if not is_same(actual := actual.cpu(), expected):
                return wrong_values(actual, expected, actual != expected)
    return None


def is_same(actual: Tensor, expected: Tensor) -> bool:
    """Codes and fp32 scales may differ as far as float sums in another order move them; all else must be equal."""
    if expected.dtype == torch.int8:
        steps = (actual.short() - expected).abs()
        return bool(steps.max() <= 1 and steps.sum() <= 1 + steps.numel() // 1000)
    if expected.dtype == torch.float32:
        return torch.allclose(actual, expected, rtol=1e-5, atol=0)
    return torch.equal(actual, expected)
