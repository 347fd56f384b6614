"""Record a call's launches once, and repeat them on other tensors without Triton's per-launch Python.

A plain `kernel[grid](...)` binds, specialises and hashes its arguments every time. A replay hands raw addresses to the
launcher of the binary that the recorded call used. That leans on `CompiledKernel.run`, which is internal to Triton, so
on a version not listed here every call takes the plain launch.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from tritonq.backends.triton import launch, records
from tritonq.core.config import round_up

KNOWN_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))

_MAX_REPLAYS = 4096

#: By everything that a call's launches are specialised on. None marks a call that cannot be replayed.
replays: dict[Hashable, "Replay | None"] = {}

_kinds: dict[Hashable, int] = {}
_numbers = itertools.count()


def kind_of(settings: Hashable, tensors: Sequence[Tensor | None]) -> int:
    """A number that is the same for layers that can share their replays. It is quick to hash."""
    if len(_kinds) >= _MAX_REPLAYS:
        _kinds.clear()
    facts = (None if x is None else (x.shape, x.dtype, x.device, x.data_ptr() & 15) for x in tensors)
    return _kinds.setdefault((settings, *facts), next(_numbers))


def remember(key: Hashable, replay: "Replay | None") -> None:
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    replays[key] = replay


class Number(int):
    """An input that is an integer, such as a length. The kernel must not be specialised on it."""


class Recorder(launch.Runner):
    """Runs launches as usual, and notes them along with the tensors that they allocate."""

    def __init__(self, inputs: Sequence[Tensor | Number | None]) -> None:
        self.inputs = inputs
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[Any, tuple[int, ...], tuple[Any, ...]]] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        self.allocated.append(super().empty(shape, dtype, device))
        return self.allocated[-1]

    def launch(
        self, kernel: triton.JITFunction, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any
    ) -> Any:
        plain = (int(arg) if isinstance(arg, Number) else arg for arg in args)
        self.launches.append((super().launch(kernel, grid, device, *plain, **options), grid, args))

    def replay(self, result: Tensor) -> "Replay | None":
        """None if the launches were interpreted, or took a tensor that came from elsewhere."""
        if launch.TRITON not in KNOWN_VERSIONS or any(binary is None for binary, _, _ in self.launches):
            return None
        try:
            return Replay(self, result)
        except _UnknownArgumentError:
            return None


class _UnknownArgumentError(Exception):
    pass


def _descriptor(fields: dict[str, Any], at: int, values: list[Any]) -> SimpleNamespace:
    """As much of a TMA descriptor as the launcher reads. Its constructor's checks passed for the recorded one."""
    descriptor = SimpleNamespace(**fields)
    descriptor.base = SimpleNamespace(data_ptr=values[at].__int__)
    return descriptor


class Replay:
    """Call it with the inputs' addresses. They must have the recorded shapes, strides, dtypes, alignment and device.

    Each launch picks its arguments from one list: the stream, the inputs, the output, the places in scratch memory, the
    constants and, last to first, the tuples and TMA descriptors built from those. It keeps no tensor alive.
    """

    def __init__(self, recorder: Recorder, result: Tensor) -> None:
        out = next((tensor for tensor in recorder.allocated if tensor.data_ptr() == result.data_ptr()), None)
        if out is None:
            raise _UnknownArgumentError
        self._layout, self._dtype, self._device = (tuple(result.shape), result.stride()), out.dtype, out.device
        self._out_bytes = round_up(out.nbytes, 256)
        self._index = out.device.index or 0
        self._current_device = triton.runtime.driver.active.get_current_device
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._binaries = [binary for binary, _, _ in recorder.launches]  # they own the loaded code

        taken = {tensor.data_ptr() for _, _, args in recorder.launches for tensor in records.tensors_in(args)}
        offsets: dict[int, int] = {}
        self._scratch_bytes = 0  # one allocation serves them all
        for tensor in (tensor for tensor in recorder.allocated if tensor is not out):
            start = tensor.data_ptr()  # a launch may also take a part of it, as the gate's `up`
            offsets |= {
                at: self._scratch_bytes + at - start for at in taken | {start} if 0 <= at - start < tensor.nbytes
            }
            self._scratch_bytes += round_up(tensor.nbytes, 256)
        self._offsets = list(offsets.values())

        inputs = (value.data_ptr() if isinstance(value, Tensor) else value for value in recorder.inputs)
        variables = [None, *inputs, out.data_ptr(), *offsets]  # the stream comes first
        self._constants: list[Any] = []
        self._builders: list[Callable[[list[Any]], Any]] = []

        def constant(value: Any) -> int:
            self._constants.append(value)
            return len(variables) + len(self._constants) - 1

        def scalar(value: Any) -> int:
            if isinstance(value, Number):
                found = [i for i, variable in enumerate(variables) if variable is value]
            elif isinstance(value, int | float | str | None):
                return constant(value)
            else:
                at = value.data_ptr() if isinstance(value, Tensor) else -1
                found = [i for i, variable in enumerate(variables) if type(variable) is int and variable == at]
            if len(found) != 1:
                raise _UnknownArgumentError
            return found[0]

        def argument(value: Any) -> int:
            if hasattr(value, "block_shape"):
                self._builders.insert(
                    0, functools.partial(_descriptor, vars(value) | {"base": None}, scalar(value.base))
                )
            elif isinstance(value, tuple) and any(isinstance(part, Tensor) for part in value):
                self._builders.insert(0, itemgetter(*map(scalar, value)))
            else:
                return constant(value) if isinstance(value, tuple) else scalar(value)
            return -len(self._builders)

        self._launches = []
        for binary, grid, args in recorder.launches:
            head = [*map(constant, (*grid, 1, 1)[:3]), 0, constant(binary.function)]
            head += map(constant, (binary.packed_metadata, None, None, None))  # no launch metadata and no hooks
            self._launches.append((binary.run, itemgetter(*head, *map(argument, args))))

    def __call__(self, addresses: Sequence[int]) -> Tensor:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(addresses)
        out = torch.empty_strided(*self._layout, dtype=self._dtype, device=self._device)  # half of `empty`'s time
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        self._launch([self._current_stream(self._index), *addresses, out.data_ptr()], scratch.data_ptr())
        return out

    @staticmethod
    def in_turn(replays: Sequence["Replay"], x_at: int, others: Sequence[Sequence[int]]) -> Tensor:
        """Run each on the output of the one before, and on its `others`. Their outputs must be alike.

        They share their scratch memory, and write to the result and to a spare output by turns.
        """
        last = replays[-1]
        if last._current_device() != last._index:
            with torch.cuda.device(last._index):
                return Replay.in_turn(replays, x_at, others)
        out = torch.empty_strided(*last._layout, dtype=last._dtype, device=last._device)
        spare_bytes, most = last._out_bytes * (len(replays) > 1), max(again._scratch_bytes for again in set(replays))
        memory = torch.empty(spare_bytes + most, dtype=torch.uint8, device=last._device)
        stream, scratch_at = last._current_stream(last._index), memory.data_ptr() + spare_bytes
        out_at, next_at = (out.data_ptr(), memory.data_ptr())[:: 1 if len(replays) % 2 else -1]
        for again, addresses in zip(replays, others, strict=True):
            again._launch([stream, x_at, *addresses, out_at], scratch_at)
            x_at, out_at, next_at = out_at, next_at, out_at
        return out

    def _launch(self, values: list[Any], scratch_at: int) -> None:
        for offset in self._offsets:
            values.append(scratch_at + offset)
        values += self._constants
        values += [build(values) for build in self._builders]
        for run, arguments in self._launches:
            run(*arguments(values))
