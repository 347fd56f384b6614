"""Tune a model's launches as `convert` fuses them, and its matmuls as lone layers. The targets' lengths come first."""

import sys
import time
import warnings
from collections.abc import Sequence

import pandas as pd

import tritonq
from bench import results
from bench.shapes import MODELS, merged_shapes, one_block_model
from tritonq.backends.triton.tiling import keys
from tritonq.cli.arguments import placement
from tritonq.tuner.autotune import tune
from tritonq.tuner.survey import problems_of
from tritonq.tuning_problems import LayerProblem, Problem

#: Long prompts have the most to gain, and 2048 rows take nearly the same kernels as 4096.
_ROUNDS = ((4096,), (2048,), (16,), (128, 256), keys.BUCKETS["matmul"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = results.parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--rows", type=int, nargs="+", help="values of M (default: 1 to 8192)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no search after this long")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    device, dtype = placement(args)
    with tritonq.use_backend("triton"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the budget")
        # Where two have one key, the later is the one that is timed.
        problems: list[tuple[Problem, int | None]] = [
            *((LayerProblem(device, dtype, n, k), None) for n, k in merged_shapes(args.model)),
            *problems_of(tritonq.convert(one_block_model(args.model, device, dtype))),
        ]
        frames = []
        for rows in [args.rows] if args.rows else _ROUNDS:
            frames.append(tune(problems, rows, max(deadline - time.monotonic(), 1e-9)))
            frame = pd.concat(frames).drop_duplicates(["op", "dtypes", "epilogue", "n", "k", "m"])
            results.save("tune", [{"model": args.model, **row} for _, row in frame.iterrows()], args, device, dtype)
    done = frame[frame.status != "skipped"]
    print(
        done.round(2).to_string(index=False),
        f"\n{len(done)} of {len(frame)} are tuned; a second run goes on from here.",
    )
    return results.UNFINISHED if len(done) < len(frame) else 0


if __name__ == "__main__":
    sys.exit(main())
