"""Compile the launches that a call would make, for a GPU that is not there."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from tritonq import use_backend
from tritonq.backends.triton import launch, replay
from tritonq.backends.triton.tiling import lookup
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.table import Entry


@dataclass(frozen=True)
class Compiled:
    """One launch, specialised exactly as it would be on the GPU."""

    kernel: str
    grid: tuple[int, ...]
    num_warps: int
    shared_memory: int
    registers: int
    stack: int  # bytes of local memory per thread: anything above 0 is a spill
    is_dependent: bool
    ptx: str
    sass: str  # only of a Gluon kernel, as it takes a while to make


@dataclass(frozen=True)
class _Driver:
    """As much of a driver as Triton's compiler asks for. Triton caches by device, so each target is its own."""

    arch: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.arch}"

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def chosen(config: MatmulConfig | None) -> Iterator[None]:
    """As if a tuning table had `config` for every linear layer, and nothing else."""
    op = config and ("linear" if config.variant == "quantizing" else "matmul")
    find = mock.patch.object(
        lookup, "find", lambda gpu, key: Entry(key, config, 1, 1) if config and key.op == op else None
    )
    with find, mock.patch.object(replay, "replays", {}):
        yield


def compile_kernel(gpu: Gpu, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
    with mock.patch.object(triton.runtime.driver, "_active", _Driver(gpu.arch)):
        return kernel.warmup(*args, grid=grid, **options)


def compile_launches(gpu: Gpu, call: Callable[[], object]) -> list[Compiled]:
    """Run `call`, whose tensors are on the CPU, compiling each kernel for `gpu` in place of launching it."""
    found = []

    def compile_only(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
        found.append(_inspect(compile_kernel(gpu, kernel, grid, *args, **options), grid, kernel.is_gluon()))

    with (
        use_backend("triton"),
        mock.patch.object(launch, "gpu_of", return_value=gpu),
        mock.patch.object(launch, "launch", compile_only),
        chosen(None),  # the rule's choice, whatever this machine has tuned
    ):
        call()
    return found


def _inspect(binary: Any, grid: tuple[int, ...], disassemble: bool) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file.name], text=True) if disassemble else ""
    figures = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", usage)}
    meta = binary.metadata
    resources = meta.num_warps, meta.shared, figures["REG"], figures["STACK"]
    return Compiled(binary.name, grid, *resources, meta.launch_pdl, binary.asm["ptx"], sass)
