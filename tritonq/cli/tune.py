"""Find the fastest kernel configurations for a model's layers on this GPU, and remember them."""

import argparse
import re
import sys
from collections.abc import Sequence

import torch

from tritonq.cli import loading
from tritonq.conversion.plan import plan
from tritonq.errors import InputError
from tritonq.nn.layer import MAX_IN_FEATURES
from tritonq.tuner.autotune import tune
from tritonq.tuning import lookup
from tritonq.tuning.problem import ExpertsProblem, LayerProblem, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", help="hub name, folder or config.json; only the config is read")
    what.add_argument("--shapes", type=_shape, nargs="+", metavar="NxK", help="layers, as outputs x inputs")
    parser.add_argument("--bias", action="store_true", help="the layers of --shapes have a bias")
    parser.add_argument("--calibrated", action="store_true", help="the model will be converted with calibration")
    parser.add_argument("--rows", type=loading.positive_int, nargs="+", metavar="M", help="tokens per call (1 to 8192)")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="start no search after this; a rerun resumes")
    parser.add_argument("--retune", action="store_true", help="search again where a table has a result")
    parser.add_argument("--exhaustive", action="store_true", help="time all that can launch; many times slower")
    loading.add_common_arguments(parser)


def run(args: argparse.Namespace) -> None:
    device, dtype = loading.placement(args)
    problems: Sequence[Problem]
    if args.shapes:
        problems = [LayerProblem(device, dtype, n, k, args.bias, args.calibrated) for n, k in args.shapes]
    else:
        problems = _problems_of(args.model, LayerProblem(device, dtype, 0, 0, smoothed=args.calibrated))
    frame = tune([(problem, None) for problem in problems], args.rows, args.budget, args.retune, args.exhaustive)
    print(frame.to_json(orient="records") if args.json else frame.round(2).to_string(index=False, na_rep=""))
    print(f"The table is {lookup.user_table()}", file=sys.stderr)


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)
    if match is None or int(match[2]) > MAX_IN_FEATURES:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK, such as 14336x4096, with K up to {MAX_IN_FEATURES}")
    return int(match[1]), int(match[2])


def _problems_of(name: str, like: LayerProblem) -> list[Problem]:
    """Of the layers that `convert` would take, and of their fusions. A model of one or two blocks shows them all."""
    config = loading.load_config(name)
    model = loading.random_model(config, torch.device("meta"), like.dtype)
    raise NotImplementedError
