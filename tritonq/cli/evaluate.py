"""Compare an int8 language model with its float original on some text: perplexity, KL and top-1 agreement."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import tritonq
from tritonq.benchmark.accuracy import compare
from tritonq.calibration.inputs import model_inputs
from tritonq.cli import arguments, loading
from tritonq.core.config import dtype_name
from tritonq.core.errors import InputError
from tritonq.introspect.copies import sharing_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


#: With fewer tokens than this, the figures are mostly chance.
_FEW_TOKENS = 256

#: The exit code for a figure over its limit. An error is 1, and bad usage 2.
_OVER_THE_LIMIT = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.set_defaults(model=None)
    parser.add_argument("text", help=f"{arguments.DATA}, to score; with --reference it may be left out")
    parser.add_argument("--reference", metavar="FLOAT", help="the float original, if the model is an int8 checkpoint")
    limit: dict[str, Any] = {"type": _limit, "metavar": "KL"}
    parser.add_argument("--max-kl", help=f"exit with {_OVER_THE_LIMIT} if the mean KL is higher", **limit)
    parser.add_argument("--max-kl-p999", help="the same for the 99.9th percentile of KL over tokens", **limit)
    arguments.add_selection_arguments(parser)
    arguments.add_calibration_arguments(parser)
    arguments.add_common_arguments(parser)


def _limit(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def run(args: argparse.Namespace) -> int:
    if args.model is None:  # a single argument is the checkpoint if there is a reference, and otherwise the text
        args.model, args.text = (args.text, None) if args.reference else (arguments.DEFAULT_MODEL, args.text)
    device, dtype = arguments.placement(args)
    config = _checked_config(args)
    text = None
    if args.text is not None:  # a checkpoint of format version 1 may have no tokenizer
        tokenizer = args.reference and loading.load_tokenizer(args.reference, trust_remote_code=args.trust_remote_code)
        text = arguments.windows_of(Path(args.text), args, config.get_text_config(), tokenizer)
    model, original = _pair(args, config, device, dtype)
    text = text or [window for batch in model_inputs(original, "self") for window in batch["input_ids"].split(1)]
    if (tokens := sum(window.shape[1] for window in text)) < _FEW_TOKENS:
        print(f"tritonq eval: warning: only {tokens} tokens are scored, too few for steady figures", file=sys.stderr)
    summary, figures = tritonq.report(model), compare(model, original, text)
    limits = {"kl": ("the mean KL", args.max_kl), "kl_p999": ("the 99.9th percentile of KL", args.max_kl_p999)}
    failures = [
        f"{title}, {figures[key]:.5f}, is over its limit of {limit:g}"
        for key, (title, limit) in limits.items()
        if limit is not None and not figures[key] <= limit  # NaN fails too
    ]

    if args.json:
        setting = {"model": args.model, "device": str(device), "dtype": dtype_name(dtype), "backend": summary.backend}
        facts = {"reference": args.reference, "coverage": summary.coverage, "tokens": tokens, "passed": not failures}
        print(json.dumps(setting | facts | figures))
    else:
        origin = args.text or "text that the float model wrote"
        print(f"{summary}\n\n{tokens} tokens of {origin}, in windows of up to {max(ids.shape[1] for ids in text)}")
        ours, theirs = figures["perplexity"], figures["float_perplexity"]
        print(f"perplexity        {ours:.3f} in int8, {theirs:.3f} in {dtype_name(dtype)}")
        print(f"KL from float     {figures['kl']:.5f} on average, {figures['kl_p999']:.5f} at the 99.9th percentile")
        print(f"same top token    {figures['top1']:.1%}")
    for failure in failures:
        print(f"tritonq eval: failed: {failure}", file=sys.stderr)
    return _OVER_THE_LIMIT if failures else 0


def _checked_config(args: argparse.Namespace) -> "PreTrainedConfig":
    config = loading.load_config(args.model, **arguments.source(args))
    loading.check_causal(config)
    arguments.check_not_converting(args, config)
    if args.reference is None:
        if loading.is_quantized(config):
            raise InputError(f"{args.model} is converted already; name its float original with --reference")
        return config
    if not loading.is_quantized(config):
        raise InputError(f"{args.model} is a float model, which is its own reference; leave out --reference")
    original = loading.float_config(args.reference, trust_remote_code=args.trust_remote_code)
    ours, theirs = config.get_text_config().vocab_size, original.get_text_config().vocab_size
    if ours != theirs:
        raise InputError(f"{args.reference} is not the original: it has a vocabulary of {theirs} tokens, not {ours}")
    return config


def _pair(
    args: argparse.Namespace, config: "PreTrainedConfig", device: torch.device, dtype: torch.dtype
) -> "tuple[PreTrainedModel, PreTrainedModel]":
    """The int8 model and the float one."""
    if args.reference is not None:
        model = loading.load_model(args.model, device, dtype, **arguments.source(args))
        return model, loading.load_model(args.reference, device, dtype, trust_remote_code=args.trust_remote_code)
    options = arguments.calibration_options(args, config) | arguments.selection(args)
    original = loading.load_model(args.model, device, dtype, **arguments.source(args))
    return tritonq.convert(sharing_tensors(original), **options), original
