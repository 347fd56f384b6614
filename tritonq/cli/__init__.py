"""The `tritonq` command."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import nullcontext

import torch

import tritonq
from tritonq.cli import bench, convert, doctor, evaluate, generate, tune

_COMMANDS = {"generate": generate, "convert": convert, "eval": evaluate, "tune": tune, "bench": bench, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritonq", description="Int8 inference for PyTorch models on Triton kernels.")
    parser.add_argument("--version", action="version", version=f"tritonq {tritonq.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        with tritonq.use_backend(args.backend) if args.backend else nullcontext():
            _COMMANDS[args.command].run(args)
    except (tritonq.TritonqError, OSError, torch.OutOfMemoryError) as error:
        print(f"tritonq {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
