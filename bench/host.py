"""Host time of a converted layer's forward, allocations included, beside the dispatcher with plain launches.

Without a GPU the driver's launch does nothing, and tensors come from the CPU's allocator.
"""

import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

import tritonq
from bench import results
from tests.tools import stub_driver
from tests.tools.offline import chosen
from tritonq.backends.triton import dispatch, launch
from tritonq.backends.triton.kernels.decode import quantize_and_decode
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import FEW_ROWS, MatmulConfig, Variant
from tritonq.benchmark import timing
from tritonq.cli.arguments import placement
from tritonq.core.config import Epilogue, Quantizer

_CALLS = 200


class PlainLayer(nn.Module):
    """The baseline: one registered op that launches the same kernels by `kernel[grid](...)`.

    It is given its configurations, and checks no arguments, so it does less work than the layer that it stands beside.
    """

    def __init__(self, layer: tritonq.nn.Int8Linear, m: int, config: MatmulConfig) -> None:
        super().__init__()
        self.register_buffer("codes", layer.codes)
        self.register_buffer("weight_scale", layer.weight_scale)
        quantizer = Quantizer(layer.codes.shape[1], True, layer.multiplier)
        quantize_config = rules.quantize_config(launch.gpu_of(layer.codes.device), m, quantizer.width)
        options = launch.RUNNER, dispatch.is_dependent(layer.codes.device, m)

        def run(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
            if config.variant == "quantizing":
                return quantize_and_decode(x, quantizer, weight, Epilogue(x.dtype, 1.0, weight_scale), config, *options)
            codes, scale = quantize(x, quantizer, quantize_config, *options)
            return matmul(codes, weight, Epilogue(x.dtype, scale, weight_scale), config, *options)

        self.op = torch.library.custom_op(f"tritonq_bench::plain_{config.variant}", run, mutates_args=())

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x, self.codes, self.weight_scale)


@torch.no_grad()
def measure(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    """The layer is small, so that a real GPU keeps ahead of the host and the wall clock shows the host alone."""
    layer = tritonq.nn.Int8Linear.from_float(nn.Linear(512, 512, bias=False, device=device, dtype=dtype))
    gpu, rows = launch.gpu_of(device), []
    for variant in get_args(Variant):
        m = 1 if variant in FEW_ROWS else 128
        config = MatmulConfig(variant, 16 if m == 1 else 64, 64, 128, 4, 3)
        if not config.fits(gpu, m, 512):
            continue
        x = torch.randn(m, 512, device=device, dtype=dtype)
        rivals = {"tritonq": layer, "plain": PlainLayer(layer, m, config)}
        calls = {name: [functools.partial(module, x)] * _CALLS for name, module in rivals.items()}
        with chosen(config):
            times = timing.measure(calls, device, rounds=31)
        for name, time in times.items():
            labels = {"model": f"Triton {gpu.triton_version}, {variant}", "m": m, "rival": name}
            rows.append(labels | time._asdict() | {"share_of_plain": time.median_us / times["plain"].median_us})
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
