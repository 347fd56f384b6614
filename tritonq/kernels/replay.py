"""Record a call's launches once, and repeat them on other tensors without Triton's per-launch Python.

A plain `kernel[grid](...)` binds, specialises and hashes its arguments every time. A replay hands raw addresses to the
launcher of the binary that the recorded call used. That leans on `CompiledKernel.run`, which is internal to Triton, so
on a version not listed here every call takes the plain launch.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
import triton
from torch import Tensor

from tritonq.config import round_up
from tritonq.kernels import launch
from tritonq.tuning import lookup

KNOWN_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))

_MAX_REPLAYS = 4096

#: By everything that a call's launches are specialised on. None marks a call that cannot be replayed.
replays: dict[Any, "Replay | None"] = {}
lookup.on_reload.append(replays.clear)


def remember(key: Any, replay: "Replay | None") -> None:
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    replays[key] = replay


def cached(settings: Any, inputs: Sequence[Tensor | None], call: Callable[[launch.Runner], Tensor]) -> Tensor:
    """`call`, replayed from its second time on. `settings` is all that it depends on beside `inputs`."""
    key, addresses = [settings], []
    for tensor in inputs:
        addresses.append(at := 0 if tensor is None else tensor.data_ptr())
        key.append(
            None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), at & 15)
        )
    if (replay := replays.get(frozen := tuple(key))) is not None:
        return replay(*addresses)
    if frozen in replays:
        return call(launch.RUNNER)
    out = call(recorder := Recorder(inputs))
    remember(frozen, recorder.replay(out, out.shape))
    return out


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

    def replay(self, out: Tensor, out_shape: tuple[int, ...]) -> "Replay | None":
        """None if the launches were interpreted, or took a TMA descriptor or a tensor that came from elsewhere."""
        if not any(tensor is out for tensor in self.allocated):
            return None
        if launch.TRITON not in KNOWN_VERSIONS or any(binary is None for binary, _, _ in self.launches):
            return None
        try:
            return Replay(self, out, out_shape)
        except _UnknownArgumentError:
            return None


class _UnknownArgumentError(Exception):
    pass


class Replay:
    """Call it with the inputs' addresses. They must have the recorded shapes, strides, dtypes, alignment and device.

    Each launch picks its arguments from one list: the stream, the inputs, the output, the scratch tensors, the
    constants and, last to first, the tuples built from those. It keeps no tensor alive.
    """

    def __init__(self, recorder: Recorder, out: Tensor, out_shape: tuple[int, ...]) -> None:
        self._out_shape, self._out_dtype, self._device = out_shape, out.dtype, out.device
        self._index = out.device.index or 0
        self._current_device = triton.runtime.driver.active.get_current_device
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._binaries = [binary for binary, _, _ in recorder.launches]  # they own the loaded code

        scratch = [tensor for tensor in recorder.allocated if tensor is not out]
        self._offsets, self._scratch_bytes = [], 0  # one allocation serves them all
        for tensor in scratch:
            self._offsets.append(self._scratch_bytes)
            self._scratch_bytes += round_up(tensor.nbytes, 256)

        stream = object()
        variables = [stream, *recorder.inputs, out, *scratch]
        self._constants: list[Any] = []
        self._tuples: list[Callable[[list[Any]], Any]] = []

        def constant(value: Any) -> int:
            self._constants.append(value)
            return len(variables) + len(self._constants) - 1

        def scalar(value: Any) -> int:
            if isinstance(value, int | float | str | None):
                return constant(value)
            found = [i for i, variable in enumerate(variables) if variable is value]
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
            head = [*map(constant, (*grid, 1, 1)[:3]), scalar(stream), constant(binary.function)]
            head += map(constant, (binary.packed_metadata, None, None, None))  # no launch metadata and no hooks
            self._launches.append((binary.run, itemgetter(*head, *map(argument, args))))

    def __call__(self, *addresses: int) -> Tensor:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(*addresses)
        out = torch.empty(self._out_shape, dtype=self._out_dtype, device=self._device)
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        base = scratch.data_ptr()
        values = [self._current_stream(self._index), *addresses, out.data_ptr()]
        values += [base + offset for offset in self._offsets]
        values += self._constants
        values += [build(values) for build in self._tuples]
        for run, arguments in self._launches:
            run(*arguments(values))
        return out
