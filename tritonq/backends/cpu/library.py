"""Compile the C kernels for this CPU, keep the result on disk, and load it."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tritonq.backends import cache
from tritonq.backends.cpu import native
from tritonq.core.config import ACTIVATIONS, dtype_name
from tritonq.core.errors import BackendError, InputError

SOURCES = Path(__file__).parent / "kernels"

#: The numbers by which the kernels know these. Each is also defined for the compiler, in capitals.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.int32: 4, torch.bool: 5}
FUNCTIONS = {name: number for number, name in enumerate((None, "rms", "layer", *ACTIVATIONS))}


class InstructionSet(NamedTuple):
    label: str
    needs: tuple[str, ...] = ()  # as `torch.cpu.get_capabilities` names them
    features: tuple[str, ...] = ()  # as compilers name them


_AVX2 = InstructionSet("AVX2", ("avx2", "fma3", "f16c"), ("avx2", "fma", "f16c"))
_AVX512 = InstructionSet(
    "AVX-512",
    (*_AVX2.needs, "avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"),
    (*_AVX2.features, "avx512f", "avx512bw", "avx512vl", "avx512dq"),
)

#: Fastest first.
INSTRUCTION_SETS = {
    "avx512_vnni": InstructionSet("AVX-512 VNNI", (*_AVX512.needs, "avx512_vnni"), (*_AVX512.features, "avx512vnni")),
    "avx_vnni": InstructionSet("AVX-VNNI", (*_AVX2.needs, "avx_vnni"), (*_AVX2.features, "avxvnni")),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "arm_dot": InstructionSet("Arm dot product", ("dot",), ("dotprod",)),
    "portable": InstructionSet("portable"),
}

# Products must wrap, and a fused multiply-add would round once where the reference rounds twice.
_FLAGS = ("-O2", "-g0", "-w", "-fPIC", "-fwrapv", "-ffp-contract=off", "-fno-math-errno")


def available() -> list[str]:
    capabilities = torch.cpu.get_capabilities()
    return [name for name, isa in INSTRUCTION_SETS.items() if all(capabilities.get(need) for need in isa.needs)]


def instruction_set() -> str:
    """The fastest that this CPU has, unless TRITONQ_CPU_ISA names another."""
    name = os.environ.get("TRITONQ_CPU_ISA") or available()[0]
    if name not in available():
        raise InputError(f"TRITONQ_CPU_ISA is {name!r}; this CPU can run {', '.join(available())}")
    return name


@functools.cache
def job_type(name: str) -> type[ctypes.Structure]:
    """The struct of that name in jobs.h."""
    structs = re.findall(r"typedef struct \{(.*?)\} (\w+);", (SOURCES / "jobs.h").read_text("utf-8"), re.DOTALL)
    source = next(body for body, struct_name in structs if struct_name == name)
    lines = re.findall(r"^  (?:const )?(\w+) ?(\*?) ?(\w+);", source, re.MULTILINE)
    numbers = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
    fields = [(field, ctypes.c_void_p if pointer else numbers[kind]) for kind, pointer, field in lines]
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """The kernels for an instruction set. Raises BackendError with the cause if they cannot be had."""
    if sys.platform == "win32":
        raise BackendError("they are not written for Windows; run under WSL to have them")
    try:
        is_amd = bool(torch.cpu.get_capabilities().get("sse4a"))
        library = native.load(_cached_or_built(INSTRUCTION_SETS[name].features + ("sse4a",) * is_amd))
    except (OSError, ImportError) as error:
        raise BackendError(str(error)) from error
    sources = "\n".join(path.read_text("utf-8") for path in SOURCES.iterdir())
    for function, job in re.findall(r"^int (\w+)\(const (\w+) \*\w+\)", sources, re.MULTILINE):  # the entry points
        getattr(library, function).argtypes = [ctypes.POINTER(job_type(job))]
    ctypes.c_void_p.in_dll(library, "run_on_team").value = team()
    return library


@functools.cache
def team() -> int | None:
    """The address of GOMP_parallel in the OpenMP library that torch uses, if it has one."""
    linked = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in all that this library depends on
    if sys.platform == "linux" and hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        linked = process  # torch's own calls look here first, so a preloaded library takes the place of torch's
    if hasattr(linked, "omp_pause_resource_all") and hasattr(os, "register_at_fork"):
        # A child would wait for ever for the team's threads, which a fork does not copy. They restart on demand.
        os.register_at_fork(before=functools.partial(linked.omp_pause_resource_all, 1))
    return ctypes.cast(linked.GOMP_parallel, ctypes.c_void_p).value if hasattr(linked, "GOMP_parallel") else None


def compiler(features: tuple[str, ...]) -> list[str]:
    """The compiler's command: Zig's clang, which pip installs with tritonq, or else the system's `cc`."""
    numbers = {dtype_name(dtype): number for dtype, number in DTYPES.items()} | FUNCTIONS
    flags = [*_FLAGS, *(f"-D{name.upper()}={number}" for name, number in numbers.items() if name)]
    if importlib.util.find_spec("ziglang") is not None:
        return [sys.executable, "-m", "ziglang", "cc", "-mcpu=" + "+".join(("baseline", *features)), *flags]
    targets = ["-march=armv8.2-a+dotprod" if feature == "dotprod" else f"-m{feature}" for feature in features]
    return ["cc", *targets, *flags]


def _cached_or_built(features: tuple[str, ...]) -> bytes:
    command = compiler(features)
    sources = [path.read_bytes() for path in (*sorted(SOURCES.iterdir()), Path(native.__file__))]
    digest = cache.digest(platform.machine(), sys.platform, native.compiler_version(command), command[1:], sources)
    name = f"cpu/{digest}"
    if (binary := cache.read(name)) is None:
        binary = native.build(command, SOURCES / "library.c")
        cache.write(name, binary)
    return binary
