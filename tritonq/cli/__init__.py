"""The `tritonq` command."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch

import tritonq
from tritonq.cli import bench, convert, doctor, evaluate, generate, report, serve, tune

_COMMANDS = {
    "generate": generate,
    "convert": convert,
    "serve": serve,
    "eval": evaluate,
    "report": report,
    "tune": tune,
    "bench": bench,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")


def parser() -> argparse.ArgumentParser:
    result = _Parser(prog="tritonq", description="Int8 inference for PyTorch models on Triton kernels.")
    result.add_argument("--version", action="version", version=f"tritonq {tritonq.__version__}")
    commands = result.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return result


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)

    def say(kind: str, message: object) -> None:
        print(f"tritonq {args.command}: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)

    def show(message: Warning | str, category: type[Warning], *where: Any, shown: Any = warnings.showwarning) -> None:
        if category is tritonq.TritonqWarning:
            say("warning", message)
        else:
            shown(message, category, *where)

    try:
        with tritonq.use_backend(args.backend) if args.backend else nullcontext(), warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            return _COMMANDS[args.command].run(args) or 0
    except (tritonq.TritonqError, OSError, torch.OutOfMemoryError) as error:
        say("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
