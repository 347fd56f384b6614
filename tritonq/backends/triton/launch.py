"""Run a kernel where its tensors are: compiled on their GPU and its current stream, or in the interpreter."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.errors import PTXASError

from tritonq.backends.triton import interpreter
from tritonq.backends.triton.tiling import lookup
from tritonq.backends.triton.tiling.configs import Config
from tritonq.backends.triton.tiling.gpu import INTERPRETER, Gpu
from tritonq.backends.triton.tiling.keys import Key

Result = TypeVar("Result")

#: A configuration cannot be compiled or loaded. A failed compiler pass raises a bare RuntimeError.
BUILD_ERRORS = (triton.CompilationError, triton.OutOfResources, PTXASError, RuntimeError)

_major, _minor = triton.__version__.split(".")[:2]
TRITON = (int(_major), int(_minor))


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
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
            return f"Triton cannot start its GPU driver ({error})"
    return None


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
    """Returns the compiled kernel, or None from the interpreter."""
    if device.type != "cuda":
        return interpreter.run(kernel, grid, *args, **options)
    if device.index == torch.cuda.current_device():
        return kernel[grid](*args, **options)
    with torch.cuda.device(device):  # Triton launches on the current device, whatever the tensors say
        return kernel[grid](*args, **options)


def precompile(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel.warmup(*args, grid=grid, **options)


class Runner:
    """What a launcher allocates and launches through. Subclasses record, poison or only compile."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def launch(self, kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> Any:
        return launch(kernel, grid, device, *args, **options)


RUNNER = Runner()


def tuned(gpu: Gpu, key: Key, by_rule: Config, run: Callable[[Any], Result]) -> Result:
    """`run` with the table's configuration for `key`, or with the rule's. A bad entry never stops inference."""
    entry = lookup.find(gpu, key)
    if entry is not None:
        try:
            return run(entry.config)
        except torch.OutOfMemoryError:
            raise
        except BUILD_ERRORS as error:
            lookup.discard(gpu, key, error)
    return run(by_rule)
