"""Compile and check all the kernels of some layers at once, for every number of rows, when they are first used.

Which kernels those are is learnt from the dispatcher, by running each layer on the meta device.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.protocol import Form
from tritonq.backends.triton import inputs, launch, selfcheck
from tritonq.backends.triton.dispatch import Dispatcher, is_dependent
from tritonq.backends.triton.steps import Step, attention_step
from tritonq.backends.triton.tiling import lookup
from tritonq.core.attention import Attention
from tritonq.core.decoder import Half, Projection

#: A rule or a table changes its choice only just after a multiple of a tile's height. Each kernel is checked at the
#: first of these that takes it, so those that nearly fill a small tile come first.
ROWS = (13, 29, 61, *range(1, 65), *range(65, 1024, 16), *range(1025, 8192, 64), *(2**n + 1 for n in range(13, 18)))

_META = torch.device("meta")

#: The layers and the steps that have been compiled.
done: set[Hashable] = set()


class Layer(NamedTuple):
    """A linear layer, or a projection of experts, as it is called."""

    projection: Projection
    dtype: torch.dtype  # of its input
    has_residual: bool = False
    slots: int = 0  # for experts, how many of them each row goes to

    def run(self, steps: Dispatcher, m: int) -> None:
        projection, empty = self.projection, functools.partial(torch.empty, device=_META)
        x = empty((m, projection.inputs), dtype=self.dtype)
        if self.slots:
            stepwise.experts(steps, *projection, x, empty(m * self.slots, dtype=torch.int64))
        else:
            residual = empty((m, projection.outputs), dtype=projection.spec.out_dtype) if self.has_residual else None
            stepwise.linear(steps, *projection, x, residual)


class _Residual(NamedTuple):
    """The norm that ends a half, if no epilogue adds its residual."""

    half: Half
    features: int
    dtype: torch.dtype

    def run(self, steps: Dispatcher, m: int) -> None:
        x = torch.empty((m, self.features), dtype=self.dtype, device=_META)
        if self.half.before is not None:
            steps.add_norm(x, self.half.before, 1.0, None)
        if not self.half.adds_in_epilogue:
            steps.add_norm(x, self.half.after, self.half.scale, x)


class _Survey(launch.Runner):
    """Launches nothing, and notes the first step that takes each configuration of each kernel."""

    def __init__(self) -> None:
        self.steps: dict[Hashable, Step] = {}

    def launch(self, *args: Any, **options: Any) -> None:
        pass

    def allows(self, device: torch.device, step: Step) -> bool:
        if (key := (step.launcher, step.options)) not in self.steps:
            self.steps[key] = step.described()
        return True


def steps_of(device: torch.device, run: Callable[[Dispatcher, int], None], rows: Iterable[int] = ROWS) -> list[Step]:
    """The different steps that `run` takes on `device` for these numbers of rows."""
    survey = _Survey()
    dispatcher = Dispatcher(survey, survey.allows)
    with launch.standing_for(device):
        for m in rows:
            run(dispatcher, m)
    return list(survey.steps.values())


def precompile(device: torch.device, layers: Sequence[Layer | _Residual], attentions: Sequence[Step] = ()) -> None:
    """What has been compiled before costs next to nothing. During graph capture it does nothing."""
    if not _is_wanted(device):
        return
    new = {(device, lookup.generation, inputs.described(layer)): layer for layer in layers}
    steps = [step for step in dict.fromkeys(attentions) if (device, step) not in done]
    steps += [step for key, layer in new.items() if key not in done for step in steps_of(device, layer.run)]
    if steps:
        with (
            ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            for step in steps:
                with contextlib.suppress(*launch.BUILD_ERRORS):  # the check meets it again, and reports it
                    step.compile(device)
        for step in steps:
            selfcheck.allows(launch.gpu_of(device), device, step)
        torch.cuda.empty_cache()  # a server sizes its KV cache by the memory that is free
    done.update(new, ((device, step) for step in attentions))


def for_halves(halves: Sequence[Half], attentions: Sequence[tuple[Attention, Form]], x: Tensor) -> None:
    """`precompile` for halves and attentions whose input has the features, dtype and device of `x`."""
    if not _is_wanted(x.device):
        return
    layers: list[Layer | _Residual] = []
    for half in halves:
        if half.first is not None and half.second is not None:
            layers += (Layer(half.first, x.dtype), Layer(half.second, x.dtype, half.adds_in_epilogue))
        layers.append(_Residual(Half(before=half.before, after=half.after, scale=half.scale), x.shape[2], x.dtype))
    dependent = is_dependent(x.device, 1)
    precompile(x.device, layers, [attention_step(spec, form, x.dtype, dependent) for spec, form in attentions])


def _is_wanted(device: torch.device) -> bool:
    is_on = device.type == "cuda" and os.environ.get("TRITONQ_PRECOMPILE") != "0"
    return is_on and not torch.cuda.is_current_stream_capturing()
