"""Find the fastest kernel configurations for a model's layers on this GPU, and remember them."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import tritonq
from tritonq.backends.triton.tiling import lookup
from tritonq.calibration.dummy import dummy_inputs
from tritonq.cli import arguments, loading
from tritonq.core.errors import InputError
from tritonq.nn.layer import MAX_IN_FEATURES
from tritonq.tuner.autotune import gpu_for, tune
from tritonq.tuner.survey import problems_of
from tritonq.tuning_problems import LayerProblem, Problem

#: The widest real layers are output heads, and this is several times the largest vocabulary.
MAX_OUT_FEATURES = 2**21


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", help="hub name, folder or config.json; only the config is read")
    what.add_argument("--shapes", type=_shape, nargs="+", metavar="NxK", help="layers, as outputs x inputs")
    parser.add_argument("--bias", action="store_true", help="the layers of --shapes have a bias")
    parser.add_argument("--calibrated", action="store_true", help="the model will be converted with calibration")
    parser.add_argument(
        "--rows", type=arguments.positive_int, nargs="+", metavar="M", help="tokens per call (default: 1 to 8192)"
    )
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="start no search after this; a rerun resumes")
    parser.add_argument("--retune", action="store_true", help="search again where a table has a result")
    parser.add_argument("--exhaustive", action="store_true", help="time all that can launch; many times slower")
    arguments.add_source_arguments(parser)
    arguments.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    problems: Sequence[Problem]
    if args.shapes:
        problems = [LayerProblem(device, dtype, n, k, args.bias) for n, k in args.shapes]
    else:
        if args.bias:
            warnings.warn("--bias is for --shapes; a model says which layers have one", tritonq.TritonqWarning, 2)
        gpu_for(device)  # before a model is built for nothing
        problems = _problems_of(args.model, device, dtype, args.calibrated, arguments.source(args))
    frame = tune([(problem, None) for problem in problems], args.rows, args.budget, args.retune, args.exhaustive)
    print(frame.to_json(orient="records") if args.json else frame.round(2).to_string(index=False, na_rep=""))
    print(f"The table is {lookup.user_table()}", file=sys.stderr)


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)
    if match is None or int(match[1]) > MAX_OUT_FEATURES or int(match[2]) > MAX_IN_FEATURES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NxK, such as 14336x4096, with N up to {MAX_OUT_FEATURES} and K up to {MAX_IN_FEATURES}"
        )
    return int(match[1]), int(match[2])


def _problems_of(
    name: str, device: torch.device, dtype: torch.dtype, calibrated: bool, source: dict[str, Any]
) -> list[Problem]:
    """The converted model's tuning problems. Fusions show only in a run, so its first blocks get random weights."""
    model = loading.random_model(loading.load_config(name, **source), torch.device("meta"), dtype, **source)
    for blocks in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        shapes = [tuple(weight.shape for weight in block.parameters()) for block in blocks]
        if len(blocks) == getattr(model.config.get_text_config(), "num_hidden_layers", None):
            del blocks[max(map(shapes.index, shapes)) + 1 :]
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=tritonq.TritonqWarning):
        for weight in model.to_empty(device=device).parameters():
            weight.normal_(0, 0.05)
        for buffer in model.buffers():  # some are variances, and some are indices
            if buffer.is_floating_point():
                buffer.uniform_(0.5, 1)
            else:
                buffer.zero_()
        example = dummy_inputs(model)
        tritonq.convert(model, calibration=example.batches if calibrated and example else None)
    if not (problems := [problem for problem, _ in problems_of(model)]):
        raise InputError(f"{name!r} has no layer that converts")
    return problems
