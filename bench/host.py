"""Host time of a converted layer's forward, allocations included, beside the dispatcher with plain launches.

Without a GPU the driver's launch does nothing, and tensors come from the CPU's allocator.
"""

import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tritonq
from bench import results, stub_driver
from tritonq.backends.triton import launch
from tritonq.backends.triton.matmul import matmul
from tritonq.backends.triton.quantize import quantize
from tritonq.backends.triton.tiling import rules
from tritonq.benchmark import timing
from tritonq.cli.arguments import placement
from tritonq.core.config import Epilogue, Quantizer

_CALLS = 200


class PlainLayer(nn.Module):
    """The baseline: one registered op that launches the same two kernels by `kernel[grid](...)`.

    It is given its configurations, and checks no arguments, so it does less work than the layer that it stands beside.
    """

    def __init__(self, layer: tritonq.nn.Int8Linear, m: int) -> None:
        super().__init__()
        self.register_buffer("codes", layer.codes)
        self.register_buffer("weight_scale", layer.weight_scale)
        gpu, (n, k) = launch.gpu_of(layer.codes.device), layer.codes.shape
        quantize_config, matmul_config = rules.quantize_config(gpu, m, k), rules.matmul_config(gpu, m, n, k)

        def run(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
            codes, scale = quantize(x, Quantizer(k, rotate=True), quantize_config)
            return matmul(codes, weight, Epilogue(x.dtype, scale, weight_scale), matmul_config)

        self.op = torch.library.custom_op(f"tritonq_bench::plain_{m}", run, mutates_args=())

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.codes, self.weight_scale)


@torch.no_grad()
def measure(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """The layer is small, so that a real GPU keeps ahead of the host and the wall clock shows the host alone."""
    layer = tritonq.nn.Int8Linear.from_float(nn.Linear(512, 512, bias=False, device=device, dtype=dtype))
    rows = []
    for m in (1, 16, 128):
        x = torch.randn(m, 512, device=device, dtype=dtype)
        rivals = {"tritonq": layer, "plain": PlainLayer(layer, m)}
        calls = {name: [functools.partial(module, x)] * _CALLS for name, module in rivals.items()}
        times = timing.measure(calls, device, rounds=31)
        for name, time in times.items():
            share = {"share_of_plain": time.median_us / times["plain"].median_us}
            rows.append(
                {"model": f"Triton {launch.gpu_of(device).triton_version}", "m": m, "rival": name}
                | time._asdict()
                | share
            )
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.set_defaults(dtype="bfloat16")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    with tempfile.TemporaryDirectory() as folder, tritonq.use_backend("triton"):
        stubbed = device.type == "cpu"
        if stubbed:
            stub_driver.install(Path(folder))
        rows = measure(device, dtype)
        described = {"backend": "triton (compiled for sm_90, launched into a stub driver)"} if stubbed else {}
        frame = results.save("host", [row | described for row in rows], args, device, dtype)
    print(frame[list(rows[0])].round(2).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(main())
