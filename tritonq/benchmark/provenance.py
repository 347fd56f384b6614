"""What a benchmark row says about where it was measured."""

import datetime
import importlib.metadata

import torch

import tritonq
from tritonq import backends
from tritonq.backends.cpu import library
from tritonq.core.config import dtype_name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    best, used = (library.INSTRUCTION_SETS[name].label for name in (library.available()[0], library.instruction_set()))
    isa = best if used == best else f"held to {used}"
    return f"CPU {torch.cpu.get_capabilities().get('cpu_name', '')} {isa} {torch.get_num_threads()} threads"


def provenance(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    return {
        "device": device_name(device),
        "backend": str(backends.select(device)),
        "dtype": dtype_name(dtype),
        "tritonq": tritonq.__version__,
        "torch": str(torch.__version__),
        "triton": version_of("triton"),
        "date": datetime.date.today().isoformat(),
    }


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
