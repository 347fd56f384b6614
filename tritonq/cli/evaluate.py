"""Convert a language model, and compare it with the float one on a text file: perplexity, KL and top-1 agreement."""

import argparse
import copy
import json
import sys
from pathlib import Path
from typing import Any

import tritonq
from tritonq.cli import loading
from tritonq.errors import InputError
from tritonq.measure.accuracy import compare, read_windows

_LENGTH = 512

#: With fewer tokens than this, the figures are mostly chance.
_FEW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=loading.DEFAULT_MODEL, help="hub name or folder (%(default)s)")
    parser.add_argument("text", type=Path, help="the text file to score")
    parser.add_argument("--calibration", metavar="FILE", help="another text file, a .pt file of maxima, or 'self'")
    parser.add_argument("--activations", choices=("dynamic", "static"), default="dynamic", help="default: %(default)s")
    parser.add_argument("--min-sqnr", type=float, metavar="DB", help="keep layers with more noise than this in float")
    parser.add_argument("--windows", type=loading.positive_int, default=8, metavar="N", help="of each file (8)")
    parser.add_argument("--length", type=loading.positive_int, metavar="N", help=f"tokens in a window ({_LENGTH})")
    parser.add_argument("--encoding", help="of the files (default: what a byte order mark says, or UTF-8)")
    loading.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = loading.placement(args)
    config, tokenizer = loading.load_config(args.model).get_text_config(), loading.load_tokenizer(args.model)
    length = args.length or min(_LENGTH, getattr(config, "max_position_embeddings", None) or _LENGTH)
    if length < 2:
        raise InputError("--length must be at least 2, for one token to predict another")
    loading.check_length(config, length, 0)
    text = read_windows(tokenizer, args.text, args.windows, length, args.encoding)
    calibration: Any = args.calibration
    if calibration not in (None, "self") and not calibration.endswith((".pt", ".pth")):
        calibration = read_windows(tokenizer, Path(calibration), args.windows, length, args.encoding)
    if (tokens := sum(window.shape[1] for window in text)) < _FEW_TOKENS:
        print(f"tritonq eval: warning: only {tokens} tokens are scored, too few for steady figures", file=sys.stderr)

    original = loading.load_model(args.model, device, dtype)
    model = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})  # no second float copy
    tritonq.convert(model, calibration=calibration, activations=args.activations, min_sqnr=args.min_sqnr)
    summary, figures = tritonq.report(model), compare(model, original, text)

    dtype_name = str(dtype).removeprefix("torch.")
    if args.json:
        setting = {"model": args.model, "device": str(device), "dtype": dtype_name, "backend": summary.backend}
        print(json.dumps(setting | {"coverage": summary.coverage, "tokens": tokens} | figures))
        return
    print(f"{summary}\n\n{tokens} tokens of {args.text}, in windows of {min(length, tokens)}")
    print(f"perplexity        {figures['perplexity']:.3f} in int8, {figures['float_perplexity']:.3f} in {dtype_name}")
    print(f"KL from float     {figures['kl']:.5f}\nsame top token    {figures['top1']:.1%}")
