"""One linear layer beside its rivals, quantization included."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.rivals import REQUIRED, Rival
from tritonq import backends
from tritonq.benchmark import timing
from tritonq.benchmark.checking import checked_sqnr
from tritonq.benchmark.timing import Call
from tritonq.core.config import Epilogue, cdiv


class Roofline(NamedTuple):
    """The device's measured peak bandwidth and throughput."""

    copy_gbps: float  # bytes read plus bytes written
    float_tops: float
    int8_tops: float  # the better of `torch._int_mm` and our matmul


def measure_roofline(device: torch.device, dtype: torch.dtype) -> Roofline:
    size = 8192 if device.type == "cuda" else 768
    source = torch.ones(1 << (30 if device.type == "cuda" else 27), dtype=torch.int8, device=device)
    target = torch.empty_like(source)
    values = torch.randn(size, size, device=device, dtype=dtype)
    codes = (values * 32).clamp(-127, 127).to(torch.int8)
    scales = torch.full((size,), 1e-3, device=device)
    calls: dict[str, Call] = {
        "copy": lambda: target.copy_(source),
        "float": lambda: values @ values.T,
        "int_mm": lambda: torch._int_mm(codes, codes.T),
        "ours": lambda: backends.select(device).matmul(codes, codes, Epilogue(dtype, scales, scales)),
    }
    times = timing.measure({name: [call] for name, call in calls.items()}, device, device.type == "cuda", rounds=3)
    us = {name: time.median_us for name, time in times.items()}
    operations = 2e-6 * size**3
    return Roofline(
        2e-3 * source.numel() / us["copy"], operations / us["float"], operations / min(us["int_mm"], us["ours"])
    )


def activations(m: int, k: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Gaussian, with one channel in 256 five times larger. Zeros or small values would flatter a power-limited GPU."""
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(m, k, device=device, generator=generator)
    x[:, ::256] *= 5
    return x.to(dtype)


@torch.no_grad()
def measure_layer(
    m: int, n: int, k: int, device: torch.device, dtype: torch.dtype, roofline: Roofline, peers: Mapping[str, Rival]
) -> list[dict[str, Any]]:
    """A row for each rival and mode. A peer that fails gets a row with its error, and no time."""
    torch.compiler.reset()  # each shape gets code of its own, however many came before
    layer = nn.Linear(k, n, bias=False, device=device, dtype=dtype).requires_grad_(False)
    layer.weight.normal_(std=k**-0.5)
    x = activations(m, k, device, dtype)
    expected = layer(x)
    least_calls = 16 if m <= 64 else 4 if device.type == "cuda" else 1  # a short sample would time its own start
    shape = {"m": m, "n": n, "k": k}
    rows: list[dict[str, Any]] = []
    calls, sqnr = {}, {}
    for name, rival in {**REQUIRED, **peers}.items():
        try:
            copies = timing.cold_copies(n * k * (dtype.itemsize if name == "float" else 1), device)
            forwards = [rival(copy.deepcopy(layer), x) for _ in range(copies)]
            sqnr[name] = checked_sqnr(f"{name} at {shape}", forwards[0](x), expected, at_least=20)
            calls[name] = [functools.partial(forward, x) for forward in forwards] * cdiv(least_calls, copies)
        except Exception as error:
            if name in REQUIRED:
                raise
            rows.append(shape | {"rival": name, "error": f"{type(error).__name__}: {error}".splitlines()[0]})

    # Eager goes first, so that whatever a rival does on its first call is over before a graph is captured.
    for mode in ("eager", "graphed") if device.type == "cuda" else ("eager",):
        times = timing.measure(calls, device, graphed=mode == "graphed", rounds=9)
        for name, time in times.items():
            figures = {"speedup": times["float"].median_us / time.median_us, "sqnr_db": sqnr[name], "error": ""}
            rates = _rates(name, m, n, k, dtype.itemsize, time.median_us, roofline)
            rows.append(shape | {"rival": name, "mode": mode} | time._asdict() | rates | figures)
    return rows


def _rates(rival: str, m: int, n: int, k: int, itemsize: int, us: float, roofline: Roofline) -> dict[str, float]:
    """Bytes are the fewest that the rival must move: the input, the weights and the output, once each."""
    weight_size, input_size = (itemsize if rival == "float" else 1), (1 if rival == "tritonq matmul" else itemsize)
    tops = 2e-6 * m * n * k / us
    gbps = 1e-3 * (m * k * input_size + n * k * weight_size + m * n * itemsize) / us
    peak = roofline.float_tops if rival == "float" else roofline.int8_tops
    return {"tops": tops, "gbps": gbps, "roofline_share": max(tops / peak, gbps / roofline.copy_gbps)}
