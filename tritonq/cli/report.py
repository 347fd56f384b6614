"""Check an int8 checkpoint's files, and list which layers run in int8, on which back end, and why others do not."""

import argparse
import json
from collections.abc import Mapping

import tritonq
from tritonq.cli import arguments, diffusion, loading
from tritonq.conversion.report import Report
from tritonq.core.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder of an int8 checkpoint")
    arguments.add_source_arguments(parser)
    arguments.add_common_arguments(parser, default_dtype="the checkpoint's")


def run(args: argparse.Namespace) -> None:
    folder = diffusion.find(args)
    if not (reports := _reports(args) if folder is None else diffusion.reports(args, folder)):
        raise InputError(f"{args.model} is a float model; `tritonq convert` makes a checkpoint of it")
    if not args.json:
        print(text_of(reports))
        return
    facts = {name: _facts(summary) for name, summary in reports.items()}
    print(json.dumps({"model": args.model} | facts.get("", {"components": facts})))


def text_of(reports: Mapping[str, Report]) -> str:
    """Each report under the name of its component in a pipeline. That of a lone model has the name ""."""
    return "\n\n".join(f"{name}:\n{summary}" if name else str(summary) for name, summary in reports.items())


def _reports(args: argparse.Namespace) -> dict[str, Report]:
    (device, dtype), source = arguments.placement(args), arguments.source(args)
    if not loading.is_quantized(config := loading.load_config(args.model, **source)):
        return {}
    model = loading.load_int8(args.model, config, dtype if args.dtype else "auto", **source)
    return {"": tritonq.report(model.to(device))}


def _facts(summary: Report) -> dict[str, object]:
    layers = json.loads(summary.to_frame().to_json(orient="records"))
    return {"backend": summary.backend, "coverage": summary.coverage, "fusions": summary.fusions, "layers": layers}
