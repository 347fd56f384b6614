"""Time a language model in int8 beside float: prefill and decode tokens per second, and memory."""

import argparse
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from tritonq.benchmark.models import DECODE_TOKENS, measure_model
from tritonq.benchmark.provenance import provenance
from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError

_SHOWN = ["batch", "prompt_tokens", "phase", "rival", "tokens_per_second", "speedup", "weight_mb", "peak_mb"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("--random-weights", action="store_true", help="read only the config, which may be a file")
    count: dict[str, Any] = {"type": arguments.positive_int, "metavar": "N"}
    parser.add_argument("--batches", nargs="+", help="batch sizes (default: 1 8 64; on a CPU, 1)", **count)
    parser.add_argument("--prompt-tokens", default=512, help="the length of each prompt (default: 512)", **count)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the rows, with quantiles and versions")
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    device, dtype = arguments.placement(args)
    if args.csv is not None and (args.csv.is_dir() or not args.csv.parent.is_dir()):
        raise InputError(f"cannot write {args.csv}: it is a folder, or its folder does not exist")
    config = loading.float_config(args.model)
    loading.check_causal(config)
    loading.check_length(config, args.prompt_tokens, DECODE_TOKENS)
    setting = provenance(device, dtype)
    model = (
        loading.random_model(config, device, dtype)
        if args.random_weights
        else loading.load_model(args.model, device, dtype)
    )
    prompts = [(batch, args.prompt_tokens) for batch in args.batches or ([1, 8, 64] if device.type == "cuda" else [1])]
    rows = tqdm(measure_model(model, prompts), total=4 * len(prompts), desc="Timing", unit="row", disable=None)
    frame = pd.DataFrame([{"model": args.model} | row | setting for row in rows])
    if args.json:
        print(frame.to_json(orient="records"))
    else:
        print(
            f"{args.model} on {setting['device']}, eager; float is {setting['dtype']}; int8 is on {setting['backend']}"
        )
        print(frame[_SHOWN].round(2).to_string(index=False, na_rep=""))
    if args.csv is not None:
        try:
            frame.to_csv(args.csv, index=False)
        except OSError as error:
            raise InputError(f"cannot write {args.csv}: {error.strerror}") from error
