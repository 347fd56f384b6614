"""A call of a launcher, apart from its memory: it can be compiled ahead of time, and tried beside the reference.

Random inputs have the call's own shapes, dtypes, alignment and optional tensors, so they run its very binaries.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.backends.protocol import Context, Form
from tritonq.backends.triton import contexts, inputs, launch
from tritonq.backends.triton.kernels.attention import Operands, attention
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.norm import add_norm
from tritonq.backends.triton.kernels.turn import turn as turn_on_gpu
from tritonq.core import decoder, reference
from tritonq.core.attention import Attention, attend, decode, turn
from tritonq.core.config import Epilogue, Quantizer

#: How far a value may be off, as a share of its tensor's RMS. The second is for a step that rounds on its way.
_CLOSE, _ROUNDED = 1e-4, 0.06


class Step(NamedTuple):
    """Once it is `described`, it can be hashed, pickled, compiled and tried."""

    kind: str  # of its kernel, as `probes` names it
    launcher: Callable[..., Any]
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        """Its kind and its tile."""
        config = dict(self.options).get("config", ())
        tile = "x".join(str(getattr(config, field)) for field in getattr(config, "_fields", ()) if "block" in field)
        return f"{self.kind} {tile}".strip()

    def described(self) -> "Step":
        return self._replace(args=inputs.described(self.args))

    def compile(self, device: torch.device) -> list[Any]:
        """The binaries that it runs on `device`."""
        builder = _Builder(device)
        with launch.standing_for(device):
            self.launcher(*self._arguments(torch.device("meta"), 0), runner=builder, **dict(self.options))
        return builder.binaries

    def fault(self, device: torch.device) -> str | None:
        """How it differs from the reference, if it does."""
        margin = _ROUNDED if self.launcher in (attention_of, quantize_and_decode) else _CLOSE
        faults = (difference(*pair, margin) for seed in range(2) for pair in self._pairs(device, seed))
        return next(filter(None, faults), None)

    def _pairs(self, device: torch.device, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        expected = reference_of(self.launcher)(*self._arguments(device, seed))
        actual = self.launcher(*self._arguments(device, seed), runner=launch.Poisoner(), **dict(self.options))
        pairs = zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
        return (pair for pair in pairs if pair[1] is not None)

    def _arguments(self, device: torch.device, seed: int) -> tuple[Any, ...]:
        maker = inputs.Maker(device, seed)
        args = maker.filled(self.args)
        if self.launcher is not attention_of:
            return args
        qkv, spec, form = args
        return qkv, spec, maker.context(spec, form, qkv.dtype)


class _Builder(launch.Runner):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.binaries: list[Any] = []

    def launch(
        self, kernel: launch.Kernel, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
    ) -> None:
        with torch.cuda.device(self._device):
            self.binaries.append(kernel.warmup(*args, grid=grid, **options))


def attention_step(spec: Attention, form: Form, dtype: torch.dtype, dependent: bool) -> Step:
    """The step for every context of that form. A cache's sizes and the scale change no binary, so it has its own."""
    spec = spec._replace(scale=spec.size**-0.5)
    batch, tokens = inputs.EXAMPLE_TOKENS
    rows = (1, batch * tokens) if form.cache == "paged" else (batch, tokens)
    qkv = inputs.Like((*rows, spec.inputs), (rows[1] * spec.inputs, spec.inputs, 1), dtype)
    return Step("attention", attention_of, (qkv, spec, form), (("dependent", dependent),)).described()


def attention_of(qkv: Tensor, spec: Attention, context: Context, **options: Any) -> tuple[Tensor | None, ...]:
    """The kernel's output for a context, and what it leaves in the cache."""
    return attention(qkv, spec, operands_of(qkv, spec, context), **options), *_contents(context)


def operands_of(qkv: Tensor, spec: Attention, context: Context) -> Operands:
    checked = contexts.checked([spec], [context], qkv)
    assert checked is not None, "the kernel takes every example"
    return Operands._make(checked[0].values)


def _attend(qkv: Tensor, spec: Attention, context: Context) -> tuple[Tensor | None, ...]:
    return attend(spec, qkv, *context), *_contents(context)


def _contents(context: Context) -> Iterator[Tensor | None]:
    storage, _, length, _ = context[0]
    yield from (decode(part) if part.dtype == torch.int8 else part for part in (storage.keys, storage.values))
    yield length if isinstance(length, Tensor) else None


def _linear(x: Tensor, quantizer: Quantizer, weight: Tensor, epilogue: Epilogue) -> Tensor:
    codes, scale = reference.quantize(x, quantizer)
    return reference.matmul(codes, weight, epilogue._replace(x_scale=scale))


def reference_of(launcher: Callable[..., Any]) -> Callable[..., Any]:
    others: dict[Any, Any] = {attention_of: _attend, quantize_and_decode: _linear, add_norm: decoder.add_norm}
    others[turn_on_gpu] = turn
    return others.get(launcher) or getattr(reference, launcher.__name__)


def difference(actual: Tensor, expected: Tensor, margin: float) -> str | None:
    """Floats may be off by a step of their dtype and by `margin`, and 1% of codes by one. Integers must be equal."""
    if expected.is_floating_point():
        wide, limits = expected.float(), torch.finfo(expected.dtype)
        rms = float(wide.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
        atol = margin * rms + limits.eps * limits.smallest_normal
        is_wrong = ~torch.isclose(actual.float(), wide, rtol=2 * limits.eps, atol=atol, equal_nan=True)
    elif expected.dtype == torch.int8:
        steps = (actual.short() - expected).abs()
        is_wrong = steps > int(steps.sum() <= 2 + steps.numel() // 100)
    else:
        is_wrong = actual != expected
    return wrong_values(actual, expected, is_wrong) if is_wrong.any() else None


def wrong_values(actual: Tensor, expected: Tensor, is_wrong: Tensor) -> str:
    wrong = is_wrong.nonzero()
    first = tuple(wrong[0].tolist())
    values = f"{actual[first].item():g} in place of {expected[first].item():g}"
    return f"{len(wrong)} of {expected.numel()} values are wrong; the first, at {list(first)}, is {values}"
