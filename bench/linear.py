"""Time the projections of a transformer block beside float and the other int8 paths, quantization included."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from bench import results, rivals
from bench.layer_timing import measure_layer, measure_roofline
from bench.shapes import MODELS, distinct_shapes, merged_shapes
from tritonq.cli.arguments import placement

#: The ends come first, so that a run which meets its deadline has the targets' shapes.
GPU_ROWS = (1, 4096, 16, 2048, 64, 256, 1024, 128, 512, 32, 8192)
_CPU_ROWS = (1, 2, 4, 8, 16, 64, 512, 4096)
_CPU_MODELS = ["smollm2-135m", "smollm2-360m", "smollm2-1.7b"]


#: On a CPU either of fp32 and bf16 may be the faster, so the one that was not asked for runs too.
OTHER_FLOAT = "other float"


def _other_float(layer: torch.nn.Linear, example: torch.Tensor) -> rivals.Forward:
    dtype = torch.bfloat16 if example.dtype == torch.float32 else torch.float32
    x, layer = example.to(dtype), layer.to(dtype)
    return lambda _: layer(x)


def block_speedups(rows: pd.DataFrame) -> pd.DataFrame:
    """Float time over each rival's, summed over a block's projections. Partly measured blocks are left out."""
    rows = rows.dropna(subset="median_us")
    rows = rows.assign(block_us=rows.median_us * rows["count"])
    sums = rows.groupby(["model", "mode", "m", "rival"])[["block_us", "count"]].sum()
    whole = 4 if (rows.get("projections", pd.Series()) == "qkv").any() else 7
    times = sums.block_us.where(sums["count"] == whole).unstack("rival")
    return times.rdiv(times["float"], axis=0).drop(columns="float").dropna(how="all")


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: three large ones; on a CPU, the SmolLM2s")
    parser.add_argument("--rows", type=int, nargs="+", help="values of M (default: 1 to 8192; on a CPU, to 4096)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no new shape after this long")
    parser.add_argument("--no-peers", action="store_true", help="time float and tritonq only; the peers compile slowly")
    parser.add_argument("--peer-rows", type=int, nargs="+", help="time the peers only at these values of M")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    device, dtype = placement(args)
    on_gpu = device.type == "cuda"
    models = args.models or (["llama-3-8b", "llama-3-70b", "qwen2.5-7b"] if on_gpu else _CPU_MODELS)
    cases = [
        (model, m, *shape, names)
        for model in models
        for m in args.rows or (GPU_ROWS if on_gpu else _CPU_ROWS)
        for shape, names in (merged_shapes if on_gpu else distinct_shapes)(model).items()
    ]

    roofline, peers = measure_roofline(device, dtype), {} if args.no_peers else rivals.peers(device)
    if not on_gpu:
        peers = peers | {OTHER_FLOAT: _other_float}
    rows: list[dict[str, Any]] = []
    for done, (model, m, n, k, names) in enumerate(tqdm(cases, desc="Layers", unit="shape", disable=None), start=1):
        labels = {"model": results.label(model, device), "projections": "+".join(names), "count": len(names)}
        beside = peers if m in (args.peer_rows or [m]) else {}
        rows += [labels | row | roofline._asdict() for row in measure_layer(m, n, k, device, dtype, roofline, beside)]
        frame = results.save("linear", rows, args, device, dtype)  # a crash later loses nothing
        if done < len(cases) and time.monotonic() > deadline:
            print(f"Out of time: {len(cases) - done} of {len(cases)} shapes were not measured.")
            break

    for rival, errors in frame[frame.error != ""].groupby("rival").error:
        print(f"{rival} failed on {len(errors)} shapes: {errors.iloc[0]}")
    print(f"{frame.device.iloc[0]}: {roofline}\nSpeed over {frame.dtype.iloc[0]}, for a block's projections:")
    print(block_speedups(frame).round(2).to_string())
    return results.UNFINISHED if done < len(cases) else 0


if __name__ == "__main__":
    sys.exit(main())
