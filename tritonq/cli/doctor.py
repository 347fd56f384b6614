"""Show the versions, the device, the back end and the tuning table in use, and check a small layer on them."""

import argparse
import json
import platform
from typing import Any

import torch

import tritonq
from tritonq import backends
from tritonq.backends.triton.tiling import lookup
from tritonq.benchmark.provenance import device_name, version_of
from tritonq.cli import arguments
from tritonq.core import reference
from tritonq.core.config import Epilogue, Quantizer
from tritonq.core.errors import BackendError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    chosen, table = backends.select(device), lookup.user_table()
    facts: dict[str, Any] = {"tritonq": tritonq.__version__, "python": platform.python_version()}
    facts |= {package: version_of(package) for package in ("torch", "triton", "transformers")}
    why = f"; no GPU is used, as {_why_no_gpu()}" if device.type == "cpu" and args.device is None else ""
    facts |= {"device": f"{device}: {device_name(device)}", "backend": f"{chosen}{why}"}
    if chosen.gpu is None:
        facts["tuning"] = f"{table}, which this back end does not use"
    else:
        facts["tuning"] = f"{table} and the shipped tables have {lookup.count(chosen.gpu)} entries for this device"
    faults = [f"{rows} rows" for rows in (3, 130) if not _matches(chosen, rows, device, dtype)]
    facts["check"] = f"FAILED at {' and '.join(faults)}" if faults else "quantize and matmul match the reference"
    print(json.dumps(facts) if args.json else "\n".join(f"{name:<14}{value}" for name, value in facts.items()))
    if faults:
        raise BackendError(f"the {chosen.name} back end does not match the reference")


def _why_no_gpu() -> str:
    return "CUDA finds none" if torch.backends.cuda.is_built() else "this torch is built without CUDA"


def _matches(chosen: backends.Backend, rows: int, device: torch.device, dtype: torch.dtype) -> bool:
    generator, quantizer = torch.Generator().manual_seed(0), Quantizer(256, rotate=True)
    x = torch.randn(rows, 200, generator=generator).to(dtype)
    weight = torch.randint(-128, 128, (192, 256), dtype=torch.int8, generator=generator)
    codes, scale = chosen.quantize(x.to(device), quantizer)
    ones = Epilogue(torch.float32, torch.ones(rows, device=device), torch.ones(192, device=device))
    exact = torch.equal(
        chosen.matmul(codes, weight.to(device), ones).cpu(), (codes.cpu().long() @ weight.long().T).float()
    )
    wanted, wanted_scale = reference.quantize(x, quantizer)
    return exact and bool((codes.cpu().int() - wanted).abs().max() <= 1) and torch.allclose(scale.cpu(), wanted_scale)
