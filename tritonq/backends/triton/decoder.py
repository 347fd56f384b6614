"""Attention, and any number of halves of decoder blocks, as one replay.

Halves that are alike share a recording, so a model has two or a few more. A step hands each of them its own addresses,
and they all work in one allocation.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.protocol import Context, DecoderCall
from tritonq.backends.triton import contexts as checks
from tritonq.backends.triton import launch, probes, records, replay
from tritonq.backends.triton.contexts import Checked
from tritonq.backends.triton.dispatch import Dispatcher, may_attend, may_run
from tritonq.backends.triton.kernels.attention import Operands
from tritonq.backends.triton.tiling import lookup
from tritonq.core.attention import Attention
from tritonq.core.decoder import Half, check_stack
from tritonq.core.errors import InputError

#: With up to this many new tokens in a sequence, attention's time goes to reading the cache.
FEW_TOKENS = 16

_NO_CONTEXT = Checked((), (), None)


def attention(spec: Attention) -> DecoderCall:
    if not spec.is_sound():
        raise InputError(f"{spec.heads} query heads, {spec.kv_heads} key heads and their norms do not fit each other")
    return _bind([_Part(_attention_alone, Half(attention=spec))], spec.inputs)


def stack(halves: Sequence[Half], features: int, dtype: torch.dtype) -> DecoderCall:
    check_stack(halves, features, dtype)
    if any(half.router is not None for half in halves):
        raise InputError("the triton back end does not route a mixture of experts")
    return _bind([_Part(_whole_half, half) for half in halves], features, dtype)


def _attention_alone(steps: Dispatcher, half: Half, x: Tensor, operands: Sequence[object]) -> Tensor:
    assert half.attention is not None
    return steps.attention(x, half.attention, Operands._make(operands))


def _whole_half(steps: Dispatcher, half: Half, x: Tensor, operands: Sequence[object]) -> Tensor:
    normed = x if half.before is None else steps.add_norm(x, half.before, 1.0, None)
    if half.first is None or half.second is None:
        return normed
    y = stepwise.linear(steps, *half.first, normed)
    if half.attention is not None:
        y = _attention_alone(steps, half, y, operands)
    if half.adds_in_epilogue:
        return stepwise.linear(steps, *half.second, y, x)
    return steps.add_norm(stepwise.linear(steps, *half.second, y), half.after, half.scale, x)


class _Part:
    """A half, with the function that launches it."""

    def __init__(self, launches: Callable[[Dispatcher, Half, Tensor, Sequence[object]], Tensor], half: Half) -> None:
        self._launches, self._half = launches, records.mapped(launch.readable, half)
        self._tensors = list(records.tensors_in(self._half))
        self.attention: Attention | None = self._half.attention
        self.addresses = [tensor.data_ptr() for tensor in self._tensors]
        self.devices = {tensor.device for tensor in self._tensors}
        self.kind = replay.kind_of((launches, records.mapped(lambda _: True, half)), self._tensors)

    def run(self, key: Hashable, x: Tensor, context: Checked) -> Tensor:
        """Run it alone, and record it if no part of its kind has been."""
        if (again := replay.replays.get(key)) is not None:
            return again((x.data_ptr(), *context.words, *self.addresses))
        if key in replay.replays:
            return self._launches(Dispatcher(), self._half, x, context.values)
        operands = [replay.Number(value) if isinstance(value, int) else value for value in context.values]
        recorder = replay.Recorder((x, *operands, *self._tensors))
        out = self._launches(Dispatcher(recorder), self._half, x, operands)
        again = recorder.replay(out)
        replay.remember(key, again if again is not None and may_run(x.device, probes.REPLAY) else None)
        return out

    def can_run(self, x: Tensor, context: Checked) -> bool:
        if self.attention is None:
            return True
        form = checks.form_of(Operands._make(context.values))
        return may_attend(x.device, self.attention, form, x.dtype)


def _bind(parts: list[_Part], features: int, dtype: torch.dtype | None = None) -> DecoderCall:
    specs = [part.attention for part in parts if part.attention is not None]
    devices = set().union(*(part.devices for part in parts))

    def call(x: Tensor, contexts: Sequence[Context]) -> Tensor | None:
        launch.address_of(x)
        shape, device = x.shape, x.device
        if not (len(shape) == 3 and shape[2] == features and dtype in (None, x.dtype) and devices <= {device}):
            return None
        if (checked := checks.checked(specs, contexts, x)) is None:
            return None
        x, remaining, shared = checks.packed(x), iter(checked), (lookup.generation, shape, x.dtype, device)
        own = [_NO_CONTEXT if part.attention is None else next(remaining) for part in parts]
        keys = [(part.kind, shared, context.facts) for part, context in zip(parts, own, strict=True)]
        replays = [again for again in map(replay.replays.get, keys) if again is not None]
        if len(replays) == len(parts):
            inputs = [(*context.words, *part.addresses) for part, context in zip(parts, own, strict=True)]
            return replay.Replay.in_turn(replays, x.data_ptr(), inputs)
        if not all(part.can_run(x, context) for part, context in zip(parts, own, strict=True)):
            return None
        for part, key, context in zip(parts, keys, own, strict=True):
            x = part.run(key, x, context)
        return x

    return call
