"""Compare the default kernels with the reference at the sizes that the benchmarks time, and repeat each bit for bit.

The work is spread over processes, since most of its time goes to compiling. The benchmarks then find those kernels in
Triton's cache.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tritonq
from bench import conv, results
from bench.shapes import CONVOLUTIONS, MODELS, merged_shapes, one_block_model
from tritonq import backends
from tritonq.blocks import fusions_in
from tritonq.cli.arguments import placement, positive_int
from tritonq.core.errors import first_line

#: They take the tiles of the lengths that `bench.linear` times, and some leave a tile partly empty.
_ROWS = (1, 13, 32, 61, 128, 250, 512, 1021, 2048, 4096)

#: Over the output's RMS. A norm or a gate moves a few codes by a step, which stays well below this.
_TOLERANCE = 0.03

_BYTES_FOR_A_WORKER = 6 << 30
_CONVOLUTION_JOBS = 4


class _Case(NamedTuple):
    name: str
    run: Callable[[], Tensor]  # on the back end in use
    repeats: int


_Job = Callable[[argparse.Namespace], Iterator[_Case]]


def _fused(index: int, args: argparse.Namespace) -> Iterator[_Case]:
    """A projection as a converted block runs it, with its norm or its gate, and its residual."""
    device, dtype = placement(args)
    model = tritonq.convert(one_block_model(args.model, device, dtype))
    step = [step for block in fusions_in(model) for step in block.steps][index]
    projection = step.as_one_layer()
    assert projection is not None

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        return backends.select(device).linear(*projection)(x, residual)

    for m in args.rows:
        x, residual = (torch.randn(m, n, device=device, dtype=dtype) for n in (projection.inputs, projection.outputs))
        call = functools.partial(run, x, residual if step.members.residual else None)
        yield _Case(f"fused {m}x{projection.outputs}x{projection.spec.in_features}", call, args.repeats)


def _lone(n: int, k: int, args: argparse.Namespace) -> Iterator[_Case]:
    """The longest runs many more times: Triton 3.6 has no fence between an async copy and the wgmma that reads it."""
    device, dtype = placement(args)
    layer = tritonq.nn.Int8Linear.from_float(nn.Linear(k, n, bias=False, device=device, dtype=dtype))
    for m in args.rows:
        call = functools.partial(layer, torch.randn(m, k, device=device, dtype=dtype))
        yield _Case(f"linear {m}x{n}x{k}", call, args.long_repeats if m == max(args.rows) else args.repeats)


def _convolutions(first: int, args: argparse.Namespace) -> Iterator[_Case]:
    device, dtype = conv.in_fp16(args)
    for shape in [shape for name in args.convolutions for shape in CONVOLUTIONS[name]][first::_CONVOLUTION_JOBS]:
        layer, x = conv.layer_and_input(shape, device, dtype)
        call = functools.partial(tritonq.nn.Int8Conv2d.from_float(layer), x)
        yield _Case(f"conv {'x'.join(map(str, shape))}", call, args.repeats)


def _compare(case: _Case) -> dict[str, Any]:
    with tritonq.use_backend("reference"):
        expected = case.run().float()
    first = case.run()
    changed = int(sum((case.run() != first).any() for _ in range(case.repeats)))  # nothing waits in between
    beyond_rounding = (first - expected).abs() - 2 * torch.finfo(first.dtype).eps * expected.abs()
    worst = float(beyond_rounding.max().clamp(min=0) / expected.square().mean().sqrt())
    faults = list(backends.select(first.device).failed_checks())  # a plainer kernel has then stood in
    if not worst <= _TOLERANCE:
        faults.append("it differs from the reference")
    if changed:
        faults.append(f"{changed} repeats gave other bits")
    return {"case": case.name, "worst_error": worst, "repeats": case.repeats, "fault": "; ".join(faults)}


@torch.no_grad()
def _work(job: _Job, args: argparse.Namespace) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    rows = []
    with tritonq.use_backend("triton"):
        for case in job(args):
            print(f"{case.name}:", flush=True)  # the log then shows where a hang or a crash was
            rows.append(_compare(case))
    return rows


def _pool(workers: int | None, device: torch.device) -> Executor:
    if workers is None and device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        workers = max(min(os.cpu_count() or 1, memory // _BYTES_FOR_A_WORKER), 1)
    if workers is None:
        return ThreadPoolExecutor(1)
    # A fault on the GPU spoils its process, so each job gets a new one.
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--rows", type=positive_int, nargs="+", default=_ROWS, help="values of M (default: 1 to 4096)")
    parser.add_argument("--convolutions", nargs="*", choices=CONVOLUTIONS, default=["resnet-50", "sdxl"])
    parser.add_argument("--repeats", type=positive_int, default=50, help="of each case")
    parser.add_argument("--long-repeats", type=positive_int, default=2000, help="of each lone layer at the largest M")
    parser.add_argument("--workers", type=positive_int, help="processes (default: as many as fit; on a CPU, none)")
    args = parser.parse_args(argv)
    device, dtype = placement(args)
    jobs: dict[str, _Job] = {}
    for index, ((n, k), (name,)) in enumerate(merged_shapes(args.model).items()):
        jobs[f"fused {name}"], jobs[f"linear {name}"] = functools.partial(_fused, index), functools.partial(_lone, n, k)
    jobs |= {f"convolutions {first}": functools.partial(_convolutions, first) for first in range(_CONVOLUTION_JOBS)}

    rows: list[dict[str, Any]] = []
    with _pool(args.workers, device) as pool:
        names = {pool.submit(_work, job, args): name for name, job in jobs.items()}
        for done in as_completed(names):
            try:
                rows += done.result()
            except Exception as error:
                traceback.print_exception(error)
                rows.append({"case": names[done], "fault": f"{type(error).__name__}: {first_line(error)}"})
            if rows:
                results.save("check", [{"model": args.model} | row for row in rows], args, device, dtype)
    faults = [f"{row['case']}: {row['fault']}" for row in rows if row["fault"]]
    print(*faults, f"{len(faults)} of {len(rows)} cases have faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
