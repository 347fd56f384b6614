"""What a benchmark row says about where it was measured."""

import datetime
import importlib.metadata

import torch

import tritonq
from tritonq import backends
from tritonq.core.config import dtype_name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    features = torch.cpu.get_capabilities()
    vnni = features.get("avx512_vnni") or features.get("avx_vnni")
    isa = torch.backends.cpu.get_cpu_capability() + (" VNNI" if vnni else "")
    return f"CPU {features.get('cpu_name', '')} {isa} {torch.get_num_threads()} threads"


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
