"""Run a kernel where its tensors are: compiled on their GPU and its current stream, or in the interpreter."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from triton import JITFunction as Kernel
from triton.runtime.errors import OutOfResources, PTXASError

from tritonq.backends.protocol import has_memory
from tritonq.backends.triton import interpreter, records
from tritonq.backends.triton.tiling.gpu import INTERPRETER, Gpu
from tritonq.core.errors import InputError

#: A configuration cannot be compiled or loaded. A failed compiler pass raises a bare RuntimeError, and
#: another Triton may have moved parts of Gluon.
BUILD_ERRORS = (triton.CompilationError, OutOfResources, PTXASError, RuntimeError, ImportError)

_major, _minor = triton.__version__.split(".")[:2]
TRITON = (int(_major), int(_minor))

_meant: ContextVar[torch.device | None] = ContextVar("tritonq_meant_device", default=None)


@contextmanager
def standing_for(device: torch.device) -> Iterator[None]:
    """Inside this block, tensors on the meta device get the kernels and tiles of `device`."""
    token = _meant.set(device)
    try:
        yield
    finally:
        _meant.reset(token)


def meant(device: torch.device) -> torch.device:
    return _meant.get() or device


def gpu_of(device: torch.device) -> Gpu:
    return _gpu_of(meant(device))


@functools.cache
def _gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    arch = 10 * card.major + card.minor
    return Gpu(card.name, arch, card.multi_processor_count, card.shared_memory_per_block_optin, TRITON)


def obstacle(device: torch.device) -> str | None:
    """Why this Triton cannot run the kernels for tensors on `device`, or None if it can."""
    if TRITON < (3, 6):
        return f"Triton {triton.__version__} is older than 3.6"
    if device.type == "cuda":
        try:
            triton.runtime.driver.active.get_current_target()  # builds Triton's driver shim, which takes a C compiler
        except Exception as error:
            return (
                f"Triton cannot start its GPU driver ({error}); it needs a C compiler, and a folder that can be "
                "written and is not mounted noexec, which TRITON_CACHE_DIR names"
            )
    return None


def address_of(tensor: torch.Tensor) -> int:
    """Raises InputError for a tensor without memory, from whose address a kernel would crash the GPU."""
    if has_memory(tensor):
        return tensor.data_ptr()
    raise InputError(
        f"a {type(tensor).__name__} of {tensor.dtype} {list(tensor.shape)} on {tensor.device} has no memory of its "
        "own, so an int8 layer cannot read it; unwrap, gather or load it first"
    )


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """A weight as a kernel reads it: contiguous, and as an alias whose memory no `.data =` can free."""
    address_of(tensor)
    return tensor.detach().contiguous()


def launch(kernel: Kernel, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
    """Returns the compiled kernel, or None from the interpreter."""
    for tensor in records.tensors_in(args):
        address_of(tensor)
    if device.type != "cuda":
        return interpreter.run(kernel, grid, *args, **options)
    if device.index == torch.cuda.current_device():
        return kernel[grid](*args, **options)
    with torch.cuda.device(device):  # Triton launches on the current device, whatever the tensors say
        return kernel[grid](*args, **options)


class Runner:
    """What a launcher allocates and launches through. Subclasses record, poison or only compile."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def launch(self, kernel: Kernel, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
        return launch(kernel, grid, device, *args, **options)


class Poisoner(Runner):
    """Spoils each output first. The allocator might hand back an earlier launch's right answer."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return super().empty(shape, dtype, device).fill_(float("nan") if dtype.is_floating_point else 99)


class Compiler(Runner):
    """Only compiles what would be launched."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return super().empty((16,), dtype, device).as_strided(shape, [0] * len(shape))  # it reads no memory

    def launch(self, kernel: Kernel, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
        if device.type == "cuda":
            with torch.cuda.device(device):
                kernel.warmup(*args, grid=grid, **options)


RUNNER = Runner()
