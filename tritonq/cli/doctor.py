"""Show the versions, the device, the back end and the tuning table in use, and check every kind of kernel on them."""

import argparse
import contextlib
import json
import platform
import subprocess
from typing import Any

import torch
from tqdm.auto import tqdm

import tritonq
from tritonq import backends
from tritonq.backends.cache import cache_folder
from tritonq.backends.triton.sandbox import Sandbox
from tritonq.backends.triton.tiling import lookup
from tritonq.backends.triton.tiling.gpu import Gpu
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
    if device.type == "cuda":
        facts["cuda"] = f"{torch.version.cuda}, driver {_driver()}, on {platform.platform()}"
    facts["cache"] = str(cache_folder())
    if chosen.gpu is None:
        facts["tuning"] = f"{table}, which this back end does not use"
    else:
        facts["tuning"] = f"{table} and the shipped tables have {lookup.count(chosen.gpu)} entries for this device"
    verdicts = {} if chosen.gpu is None else _verdicts(chosen.gpu, device)
    faults = [f"{rows} rows" for rows in (3, 130) if not _matches(chosen, rows, device, dtype)]
    facts["check"] = f"FAILED at {' and '.join(faults)}" if faults else "quantize and matmul match the reference"
    lines = [f"{name:<14}{value}" for name, value in facts.items()]
    lines += [f"  {kind:<20}{verdict}" for kind, verdict in verdicts.items()]
    print(json.dumps(facts | {"kernels": verdicts}) if args.json else "\n".join(lines))
    if faults or set(verdicts.values()) - {"passed"}:
        raise BackendError(f"the {chosen.name} back end does not match the reference")


def _verdicts(gpu: Gpu, device: torch.device) -> dict[str, str]:
    """Run every self-check again. On a GPU they run in a separate process, so a crash does not lose the report."""
    from tritonq.backends.triton import probes, selfcheck

    with contextlib.closing(Sandbox()) as sandbox:
        for kind in tqdm(probes.kinds(gpu), desc="Checking", unit="kernel", disable=None, leave=False):
            verdict = selfcheck.run_check(gpu, device, kind, sandbox if device.type == "cuda" else None)
            selfcheck.verdicts[gpu, kind] = verdict
    return {kind: selfcheck.verdicts[gpu, kind] for kind in probes.kinds(gpu)}


def _driver() -> str:
    """The NVIDIA driver's version, such as "580.65.06"."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        return subprocess.check_output(query, text=True, timeout=20).strip()
    return "unknown"


def _why_no_gpu() -> str:
    return "CUDA finds none" if torch.backends.cuda.is_built() else "this torch is built without CUDA"


def _matches(chosen: backends.Backend, rows: int, device: torch.device, dtype: torch.dtype) -> bool:
    generator, quantizer = torch.Generator().manual_seed(0), Quantizer(256, rotate=True)
    x = torch.randn(rows, 200, generator=generator).to(dtype)
    weight = torch.randint(-128, 128, (192, 256), dtype=torch.int8, generator=generator)
    codes, scale = chosen.quantize(x.to(device), quantizer)
    ones = Epilogue(torch.float32, torch.ones(rows, device=device), torch.ones(192, device=device))
    product = chosen.matmul(codes, weight.to(device), ones).cpu()
    exact = torch.equal(product, (codes.cpu().long() @ weight.long().T).float())
    wanted, wanted_scale = reference.quantize(x, quantizer)
    return exact and bool((codes.cpu().int() - wanted).abs().max() <= 1) and torch.allclose(scale.cpu(), wanted_scale)
