"""Check an int8 checkpoint's files, and list which layers run in int8, on which back end, and why others do not."""

import argparse
import json

import tritonq
from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder of an int8 checkpoint")
    arguments.add_source_arguments(parser)
    arguments.add_common_arguments(parser, default_dtype="the checkpoint's")


def run(args: argparse.Namespace) -> None:
    (device, dtype), source = arguments.placement(args), arguments.source(args)
    if not loading.is_quantized(config := loading.load_config(args.model, **source)):
        raise InputError(f"{args.model} is a float model; `tritonq convert` makes a checkpoint of it")
    model = loading.load_int8(args.model, config, dtype if args.dtype else "auto", **source)
    summary = tritonq.report(model.to(device))
    if not args.json:
        print(summary)
        return
    facts = {"model": args.model, "backend": summary.backend, "coverage": summary.coverage, "fusions": summary.fusions}
    print(json.dumps(facts | {"layers": json.loads(summary.to_frame().to_json(orient="records"))}))
