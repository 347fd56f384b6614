"""Time a language model or its int8 checkpoint beside float: prefill and decode tokens per second, and memory."""

import argparse
import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

import tritonq
from tritonq.benchmark.models import DECODE_TOKENS, measure_model
from tritonq.benchmark.provenance import provenance
from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


_SHOWN = ["batch", "prompt_tokens", "phase", "rival", "tokens_per_second", "speedup", "weight_mb", "peak_mb"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("--random-weights", action="store_true", help="read only the config, which may be a file")
    count: dict[str, Any] = {"type": arguments.positive_int, "metavar": "N"}
    parser.add_argument("--batches", nargs="+", help="batch sizes (default: 1 8 64; on a CPU, 1)", **count)
    parser.add_argument("--prompt-tokens", default=512, help="the length of each prompt (default: 512)", **count)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the rows, with quantiles and versions")
    arguments.add_selection_arguments(parser, embeddings=True)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import pandas as pd

    device, dtype = arguments.placement(args)
    if args.csv is not None and (args.csv.is_dir() or not args.csv.parent.is_dir()):
        raise InputError(f"cannot write {args.csv}: it is a folder, or its folder does not exist")
    config = loading.load_config(args.model, **arguments.source(args))
    loading.check_causal(config)
    arguments.check_not_converting(args, config)
    loading.check_length(config, args.prompt_tokens, DECODE_TOKENS)
    original, model = _pair(args, config, device, dtype)
    setting = provenance(device, dtype) | {"int8_embeddings": arguments.has_int8_embeddings(model)}
    prompts = [(batch, args.prompt_tokens) for batch in args.batches or ([1, 8, 64] if device.type == "cuda" else [1])]
    measured = measure_model(original, prompts, model)
    rows = tqdm(measured, total=4 * len(prompts), desc="Timing", unit="row", disable=None)
    frame = pd.DataFrame([{"model": args.model} | row | setting for row in rows])
    if args.json:
        print(frame.to_json(orient="records"))
    else:
        print(f"{args.model}, {arguments.describe_int8(model)}")
        print(f"on {setting['device']}, eager; float is {setting['dtype']}; int8 is on {setting['backend']}")
        print(frame[_SHOWN].round(2).to_string(index=False, na_rep=""))
    if args.csv is not None:
        try:
            frame.to_csv(args.csv, index=False)
        except OSError as error:
            raise InputError(f"cannot write {args.csv}: {error.strerror}") from error


def _pair(
    args: argparse.Namespace, config: "PreTrainedConfig", device: torch.device, dtype: torch.dtype
) -> "tuple[PreTrainedModel, PreTrainedModel]":
    """The float model and the int8 one. A checkpoint is timed beside its own weights, turned back into floats."""
    is_checkpoint, source = loading.is_quantized(config), arguments.source(args)
    if args.random_weights and is_checkpoint:
        raise InputError(f"{args.model} is converted already; --random-weights is for a float model")
    if args.random_weights:
        model = loading.random_model(config, device, dtype, **source)
    else:
        model = loading.load_model(args.model, device, dtype, **source)
    original = tritonq.dequantize(copy.deepcopy(model)) if is_checkpoint else copy.deepcopy(model)
    arguments.ensure_int8(model, args)
    return original, model
