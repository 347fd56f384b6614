"""Time and peak memory of `convert`, and of `load`, on a stack of square layers, and on ten times as many."""

import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tritonq
from bench import results
from tritonq.cli.arguments import placement

RECIPES = ("no data", "calibrated", "load")


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else resident("VmRSS")


def _stack(count: int, width: int, device: torch.device | str, dtype: torch.dtype) -> nn.Module:
    with torch.device(device):
        pairs = [(nn.Linear(width, width, dtype=dtype), nn.LayerNorm(width, dtype=dtype)) for _ in range(count)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def measure(
    recipe: str, layers: int, width: int, device: torch.device, dtype: torch.dtype, folder: Path
) -> dict[str, Any]:
    """It needs a process of its own, whose heap has no freed memory to hide a peak in."""

    def build(count: int) -> tuple[nn.Module, dict[str, Any]]:
        data = [torch.randn(64, width, device=device, dtype=dtype)]
        options = {"calibration": data}
        return _stack(count, width, "meta" if recipe == "load" else device, dtype), options

    def convert(model: nn.Module, options: dict[str, Any]) -> None:
        if recipe == "load":
            tritonq.load(folder / str(len(model)), model, device=device)  # type: ignore[arg-type]
        else:
            tritonq.convert(model, **({} if recipe == "no data" else options))

    convert(*build(2))  # imports, and the libraries' own buffers
    model, options = build(layers)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before, start = _in_use(device), time.time()
    convert(model, options)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds, weights = time.time() - start, layers * width**2
    extra = (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else resident("VmHWM")) - before
    figures = {"seconds": seconds, "ns_per_weight": 1e9 * seconds / weights}
    if recipe == "load":
        figures["peak_over_checkpoint"] = extra / sum(path.stat().st_size for path in folder.glob(f"{2 * layers}/*"))
    else:
        figures["extra_peak_layers"] = extra / (width**2 * dtype.itemsize)
        figures["share_left"] = 1 + (_in_use(device) - before) / (weights * dtype.itemsize)
    return {"model": f"{layers} x Linear({width}, {width})", "recipe": recipe} | figures


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        for count in (2, args.layers, 10 * args.layers) if "load" in args.recipes else ():
            tritonq.save(tritonq.convert(_stack(count, args.width, device, dtype)), Path(folder, str(2 * count)))
        jobs = [(recipe, layers) for recipe in args.recipes for layers in (args.layers, 10 * args.layers)]
        rows = [pool.submit(measure, *job, args.width, device, dtype, Path(folder)).result() for job in jobs]
    print(
        results.save("conversion", rows, args, device, dtype)
        .filter(regex="model|recipe|seconds|peak|left")
        .to_string(index=False)
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
