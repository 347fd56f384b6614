"""Convert a language model, and compare it with the float one on a text file: perplexity, KL and top-1 agreement."""

import argparse
import copy
import json
import sys
from pathlib import Path

import tritonq
from tritonq.benchmark.accuracy import compare
from tritonq.cli import arguments, loading
from tritonq.core.config import dtype_name

#: With fewer tokens than this, the figures are mostly chance.
_FEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument("text", type=Path, help="the text file to score")
    arguments.add_calibration_arguments(parser)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    config = loading.float_config(args.model)
    loading.check_causal(config)
    text = arguments.windows_of(args.text, args, config.get_text_config())
    options = arguments.calibration_options(args, config)
    if (tokens := sum(window.shape[1] for window in text)) < _FEW_TOKENS:
        print(f"tritonq eval: warning: only {tokens} tokens are scored, too few for steady figures", file=sys.stderr)
    original = loading.load_model(args.model, device, dtype)
    model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})  # no second float copy
    tritonq.convert(model, **options)
    summary, figures = tritonq.report(model), compare(model, original, text)

    if args.json:
        setting = {"model": args.model, "device": str(device), "dtype": dtype_name(dtype), "backend": summary.backend}
        print(json.dumps(setting | {"coverage": summary.coverage, "tokens": tokens} | figures))
        return
    print(f"{summary}\n\n{tokens} tokens of {args.text}, in windows of {text[0].shape[1]}")
    ours, theirs = figures["perplexity"], figures["float_perplexity"]
    print(f"perplexity        {ours:.3f} in int8, {theirs:.3f} in {dtype_name(dtype)}")
    print(f"KL from float     {figures['kl']:.5f}\nsame top token    {figures['top1']:.1%}")
