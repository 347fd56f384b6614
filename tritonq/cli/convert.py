"""Convert a model and save it. Without calibration it goes layer by layer, and never holds the float weights whole."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

import tritonq
from tritonq.checkpoint import commit, ownership
from tritonq.cli import arguments, diffusion, loading
from tritonq.cli.report import text_of
from tritonq.conversion.report import Report
from tritonq.core.config import FORMATS
from tritonq.core.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="tritonq",
        help="compressed-tensors is for vLLM and SGLang (default: tritonq)",
    )
    arguments.add_selection_arguments(parser)
    arguments.add_source_arguments(parser)
    arguments.add_calibration_arguments(parser)
    arguments.add_common_arguments(parser, default_dtype="the checkpoint's")


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    _check_writable(args.out)

    def checked_report(model: nn.Module) -> Report:
        if (summary := tritonq.report(model)).coverage == 0:
            raise InputError(f"no layer of {args.model} was converted, so nothing was saved")
        return summary

    facts: dict[str, object] = {"model": args.model, "out": str(args.out), "format": args.format}
    if (folder := diffusion.find(args)) is not None and diffusion.is_pipeline(folder):
        reports = diffusion.convert_pipeline(args, checked_report)
        facts["components"] = {name: {"coverage": summary.coverage} for name, summary in reports.items()}
    else:
        model = (
            _converted(args, device, dtype if args.dtype else "auto") if folder is None else diffusion.converted(args)
        )
        reports = {"": checked_report(model)}
        tritonq.save(model, args.out, args.format)
        facts["coverage"] = reports[""].coverage
    print(json.dumps(facts) if args.json else f"{text_of(reports)}\n\nsaved in {args.out}")


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _check_writable(out: Path) -> None:
    """Refuse a folder that cannot be saved into, before the conversion starts."""
    if not (nearest := _nearest_existing(out)).is_dir():
        raise InputError(f"{nearest} is a file; name a folder to write")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write in {nearest}: {error.strerror}") from error
    ownership.check_early(out, commit.ENTRIES)


def _converted(args: argparse.Namespace, device: torch.device, dtype: torch.dtype | str) -> "PreTrainedModel":
    source, selection = arguments.source(args), arguments.selection(args)
    config = loading.load_config(args.model, **source)
    calibrates = args.calibration is not None or args.activations == "static" or args.min_sqnr is not None
    if loading.is_quantized(config):
        if calibrates or any(selection.values()) or not args.smooth:
            raise InputError(f"{args.model} is converted already; to calibrate or choose layers, name the float model")
        return loading.load_int8(args.model, config, dtype, **source)
    options = selection | {"format": args.format, "smooth": args.smooth}
    kind = loading.model_class(config, **source)
    if calibrates or loading.is_fp8(config):  # FP8 weights are unpacked in memory
        options |= arguments.calibration_options(args, config)
        return tritonq.convert(
            loading.load_float(kind, args.model, config, dtype=dtype, **source).to(device), **options
        )
    blockwise = tritonq.TritonqConfig(device=device, temp_dir=_nearest_existing(args.out), **options)
    return loading.load_float(kind, args.model, config, dtype=dtype, quantization_config=blockwise, **source)
