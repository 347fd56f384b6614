"""Record a call's launches once, and repeat them on other tensors without Triton's per-launch Python.

A plain `kernel[grid](...)` binds, specialises and hashes its arguments every time. A replay hands raw addresses to the
launcher of the binary that the recorded call used. That leans on `CompiledKernel.run`, which is internal to Triton, so
on a version not listed here every call takes the plain launch.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from tritonq.config import round_up
from tritonq.kernels import launch
from tritonq.tuning import lookup

#: Views of one tensor that the call has allocated.
Result = TypeVar("Result", Tensor, list[Tensor])

KNOWN_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))

_MAX_REPLAYS = 4096

#: By everything that a call's launches are specialised on. None marks a call that cannot be replayed.
replays: dict[Any, "Replay | None"] = {}
lookup.on_reload.append(replays.clear)


def cached(settings: Any, inputs: Sequence[Tensor | None], call: Callable[[launch.Runner], Result]) -> Result:
    """`call`, replayed from its second time on. `settings` is all that it depends on beside `inputs`."""
    facts, addresses = [settings], []
    for tensor in inputs:
        if tensor is None:
            addresses.append(0)
            facts.append(None)
        else:
            addresses.append(at := tensor.data_ptr())
            facts += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), at & 15
    if (replay := replays.get(key := tuple(facts))) is not None:
        return replay(addresses)
    return first_time(key, inputs, call)


def first_time(key: Any, inputs: Sequence[Tensor | None], call: Callable[[launch.Runner], Result]) -> Result:
    """`call`, for a `key` that has no replay. It gets one if it can."""
    if key in replays:
        return call(launch.RUNNER)
    result = call(recorder := Recorder(inputs))
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    replays[key] = recorder.replay(result)
    return result


class Recorder(launch.Runner):
    """Runs launches as usual, and notes them along with the tensors that they allocate."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        self.inputs = inputs
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[Any, tuple[int, ...], tuple[Any, ...]]] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        self.allocated.append(super().empty(shape, dtype, device))
        return self.allocated[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
        self.launches.append((super().launch(kernel, grid, device, *args, **options), grid, args))

    def replay(self, result: Tensor | list[Tensor]) -> "Replay | None":
        """None if the launches were interpreted, or took a TMA descriptor or a tensor that came from elsewhere."""
        if launch.TRITON not in KNOWN_VERSIONS or any(binary is None for binary, _, _ in self.launches):
            return None
        try:
            return Replay(self, result)
        except _UnknownArgumentError:
            return None

    def owner(self, views: list[Tensor]) -> Tensor:
        """The allocated tensor that holds all of `views`."""
        for own in self.allocated:
            if all(view.dtype == own.dtype and 0 <= view.data_ptr() - own.data_ptr() < own.nbytes for view in views):
                return own
        raise _UnknownArgumentError


class _UnknownArgumentError(Exception):
    pass


class Replay:
    """Call it with the inputs' addresses. They must have the recorded shapes, strides, dtypes, alignment and device.

    Each launch picks its arguments from one list: the stream, the inputs, the output, the scratch tensors, the
    constants and, last to first, the tuples built from those. It keeps no tensor alive.
    """

    def __init__(self, recorder: Recorder, result: Tensor | list[Tensor]) -> None:
        views = result if isinstance(result, list) else [result]
        out = recorder.owner(views)
        self._is_list, self._dtype, self._device = isinstance(result, list), out.dtype, out.device
        self._views = [(tuple(v.shape), v.stride(), (v.data_ptr() - out.data_ptr()) // v.itemsize) for v in views]
        self._layout: tuple[Any, Any] = (out.numel(),), (1,)
        if len(views) == 1 and views[0].numel() == out.numel():  # it is allocated as it is wanted
            self._layout, self._views = self._views[0][:2], []
        self._index = out.device.index or 0
        self._current_device = triton.runtime.driver.active.get_current_device
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._binaries = [binary for binary, _, _ in recorder.launches]  # they own the loaded code

        scratch = [tensor for tensor in recorder.allocated if tensor is not out]
        self._offsets, self._scratch_bytes = [], 0  # one allocation serves them all
        for tensor in scratch:
            self._offsets.append(self._scratch_bytes)
            self._scratch_bytes += round_up(tensor.nbytes, 256)

        variables = [None, *recorder.inputs, out, *scratch]  # the stream comes first
        self._constants: list[Any] = []
        self._tuples: list[Callable[[list[Any]], Any]] = []

        def constant(value: Any) -> int:
            self._constants.append(value)
            return len(variables) + len(self._constants) - 1

        def scalar(value: Any) -> int:
            if isinstance(value, int | float | str | None):
                return constant(value)
            at = value.data_ptr() if isinstance(value, Tensor) else None
            found = [i for i, variable in enumerate(variables) if variable is not None and variable.data_ptr() == at]
            if len(found) != 1:
                raise _UnknownArgumentError
            return found[0]

        def argument(value: Any) -> int:
            if not isinstance(value, tuple) or len(value) < 2:
                return scalar(value)
            self._tuples.insert(0, itemgetter(*map(scalar, value)))
            return -len(self._tuples)

        self._launches = []
        for binary, grid, args in recorder.launches:
            head = [*map(constant, (*grid, 1, 1)[:3]), 0, constant(binary.function)]
            head += map(constant, (binary.packed_metadata, None, None, None))  # no launch metadata and no hooks
            self._launches.append((binary.run, itemgetter(*head, *map(argument, args))))

    def __call__(self, addresses: Sequence[int]) -> Any:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(addresses)
        out = torch.empty_strided(*self._layout, dtype=self._dtype, device=self._device)  # half of `empty`'s time
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        base = scratch.data_ptr()
        values = [self._current_stream(self._index), *addresses, out.data_ptr()]
        for offset in self._offsets:
            values.append(base + offset)
        values += self._constants
        values += [build(values) for build in self._tuples]
        for run, arguments in self._launches:
            run(*arguments(values))
        if self._views:
            views = [out.as_strided(*view) for view in self._views]
            return views if self._is_list else views[0]
        return [out] if self._is_list else out
