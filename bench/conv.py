"""Time the 3x3 convolutions of ResNet-50 and of SDXL's UNet beside float, channels-last, quantization included."""

import argparse
import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tritonq
from bench import results
from bench.shapes import CONVOLUTIONS, Convolution
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.cli.arguments import placement


def in_fp16(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    """The device and the dtype, which on a GPU is fp16 by default."""
    device, dtype = placement(args)
    return device, torch.float16 if device.type == "cuda" and args.dtype is None else dtype


def layer_and_input(shape: Convolution, device: torch.device, dtype: torch.dtype) -> tuple[nn.Conv2d, Tensor]:
    layer = nn.Conv2d(shape.channels, shape.n, 3, shape.stride, 1, device=device, dtype=dtype)
    pixels = torch.randn(shape.batch, shape.side, shape.side, shape.channels, device=device).relu_().to(dtype)
    return layer.to(memory_format=torch.channels_last), pixels.permute(0, 3, 1, 2)  # type: ignore[call-overload]


@torch.no_grad()
def measure(shape: Convolution, device: torch.device, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    layer, x = layer_and_input(shape, device, dtype)
    rivals = {"float": layer, "tritonq": tritonq.nn.Int8Conv2d.from_float(layer)}
    checked_sqnr("the int8 convolution", rivals["tritonq"](x), layer(x), at_least=25)
    calls = {name: [functools.partial(module, x)] * (4 if x.is_cuda else 1) for name, module in rivals.items()}
    times = timing.measure(calls, device, x.is_cuda, 9)  # type: ignore[arg-type]
    for name, taken in times.items():
        speedup = times["float"].median_us / taken.median_us
        yield shape._asdict() | {"rival": name} | taken._asdict() | {"speedup": speedup}


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=CONVOLUTIONS, help="default: both; on a CPU, ResNet at batch 2")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no new shape after this long")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    device, dtype = in_fp16(args)
    on_gpu = device.type == "cuda"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for name in args.models or ["resnet-50", "sdxl"][: 1 + on_gpu]:
            shapes = [shape if on_gpu else shape._replace(batch=min(shape.batch, 2)) for shape in CONVOLUTIONS[name]]
            rows: list[dict[str, Any]] = []
            for shape in shapes:
                if time.monotonic() > deadline:
                    print(f"Out of time, at {name}'s {shape}.")
                    return results.UNFINISHED
                rows += [{"model": name} | row for row in measure(shape, device, dtype)]
                frame = results.save("conv", rows, args, device, dtype)  # a time limit later loses nothing
            print(frame[list(rows[0])].round(2).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
