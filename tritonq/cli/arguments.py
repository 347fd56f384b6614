"""The arguments that several commands have, and what they mean."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import tritonq
from tritonq.backends.choice import BACKENDS
from tritonq.blocks import int8_cache
from tritonq.calibration import inputs
from tritonq.calibration.text import read_windows
from tritonq.cli.loading import check_length, is_quantized, load_tokenizer
from tritonq.conversion.report import Report
from tritonq.core.errors import InputError
from tritonq.nn.layer import Int8Layer, int8_layers
from tritonq.ops.checks import usable_device

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = "a text, JSON, CSV or Parquet file, or a saved data set"
_USUAL_DTYPE = "16-bit on a GPU, else float32"
_WINDOW = 512

#: The flags that say how to convert, each with its attribute and its default.
_CONVERTING = {f"--{name}": (name, None) for name in ("include", "exclude", "embeddings", "calibration")} | {
    "--activations": ("activations", "dynamic"),
    "--kv-cache": ("kv_cache", None),
    "--min-sqnr": ("min_sqnr", None),
    "--no-smooth": ("smooth", True),
}
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_placement_arguments(parser: argparse.ArgumentParser, default_dtype: str = _USUAL_DTYPE) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    parser.add_argument("--dtype", choices=_DTYPES, help=f"of the float model (default: {default_dtype})")


def add_common_arguments(parser: argparse.ArgumentParser, default_dtype: str = _USUAL_DTYPE) -> None:
    add_placement_arguments(parser, default_dtype)
    parser.add_argument("--backend", choices=BACKENDS, help="default: the fastest that works on the device")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=DEFAULT_MODEL, help=f"hub name or folder (default: {DEFAULT_MODEL})"
    )
    add_source_arguments(parser)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="the branch, tag or commit of a model on the hub (default: main)")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that the model comes with"
    )


def source(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `from_pretrained` and for the functions of `loading`."""
    return {"revision": args.revision, "trust_remote_code": args.trust_remote_code}


def add_selection_arguments(parser: argparse.ArgumentParser, embeddings: bool = False) -> None:
    """`embeddings` is the command's default for that option."""
    usual = "yes" if embeddings else "no"
    parser.add_argument(
        "--embeddings",
        action=argparse.BooleanOptionalAction,
        help=f"also put the output head and the embedding tables in int8 (default: {usual})",
    )
    parser.set_defaults(usual_embeddings=embeddings)
    patterns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
    parser.add_argument("--include", help="names or glob patterns of the only layers to convert", **patterns)
    parser.add_argument("--exclude", help="names or glob patterns of layers to keep in float", **patterns)
    parser.add_argument("--kv-cache", choices=["int8"], help="keep keys and values in int8 (default: in float)")


def selection(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `convert` that choose what becomes int8."""
    embeddings = args.usual_embeddings if args.embeddings is None else args.embeddings
    return {"include": args.include, "exclude": args.exclude, "embeddings": embeddings, "kv_cache": args.kv_cache}


def check_not_converting(args: argparse.Namespace, config: "PreTrainedConfig") -> None:
    """Refuse the options of `convert` for an int8 checkpoint, which runs as it was saved."""
    if not is_quantized(config):
        return
    for flag, (name, default) in _CONVERTING.items():
        if getattr(args, name, default) != default:
            raise InputError(f"{args.model} is converted already; {flag} is for a float model")


def ensure_int8(model: "PreTrainedModel", args: argparse.Namespace) -> Report:
    """Convert `model`, unless it came from an int8 checkpoint."""
    if not int8_layers(model):
        tritonq.convert(model, **selection(args))
    if (summary := tritonq.report(model)).coverage == 0:
        raise InputError(f"no layer of {args.model} converts, so there is no int8 model to run")
    return summary


def has_int8_embeddings(model: "PreTrainedModel") -> bool:
    return isinstance(model.get_input_embeddings(), Int8Layer)


def describe_int8(model: "PreTrainedModel") -> str:
    """How much of a language model is int8."""
    parts = {"output head": model.get_output_embeddings(), "embeddings": model.get_input_embeddings()}
    kinds = {name: "int8" if isinstance(part, Int8Layer) else "float" for name, part in parts.items()}
    if int8_cache.is_used_in(model):
        kinds["KV cache"] = "int8"
    share = f"{tritonq.report(model).coverage:.0%} of its matrix weights in int8"
    return f"{share}; " + ", ".join(f"{name} in {kind}" for name, kind in kinds.items())


def add_calibration_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calibration", metavar="FILE", help=f"smooth on {DATA}; a .pt file of maxima; or 'self'")
    parser.add_argument(
        "--no-smooth", dest="smooth", action="store_false", help="do not smooth, not even on made-up inputs"
    )
    parser.add_argument(
        "--activations",
        choices=("dynamic", "static"),
        default="dynamic",
        help="a scale for each token, or a calibrated one for each layer (default: %(default)s)",
    )
    parser.add_argument("--min-sqnr", type=float, metavar="DB", help="keep layers with a lower SQNR than this in float")
    parser.add_argument(
        "--windows", type=positive_int, default=8, metavar="N", help="windows to take from a text file (default: 8)"
    )
    parser.add_argument("--length", type=positive_int, metavar="N", help=f"tokens in a window (default: {_WINDOW})")
    parser.add_argument("--encoding", help="of text files (default: what a byte order mark says, or UTF-8)")
    parser.add_argument(
        "--text-fields",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the fields or columns that hold each record's text (default: the usual ones, such as text or messages)",
    )


def windows_of(
    path: Path, args: argparse.Namespace, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase | None" = None
) -> list[torch.Tensor]:
    length = args.length or min(_WINDOW, getattr(config, "max_position_embeddings", None) or _WINDOW)
    if length < 2:
        raise InputError("--length must be at least 2, for one token to predict another")
    check_length(config, length, 0)
    tokenizer = tokenizer or load_tokenizer(args.model, **source(args))
    windows = read_windows(tokenizer, path, args.windows, length, args.encoding, args.text_fields or ())
    if (largest := max(int(window.max()) for window in windows)) >= (size := getattr(config, "vocab_size", math.inf)):
        raise InputError(f"{path} has the token id {largest}, and the model only {size} tokens")
    return windows


def calibration_options(args: argparse.Namespace, config: "PreTrainedConfig") -> dict[str, Any]:
    """The keywords of `convert` that concern calibration."""
    data: Any = args.calibration
    if data not in (None, "self") and not data.endswith((".pt", ".pth")):
        data = windows_of(Path(data), args, config.get_text_config())
        # `convert` pads lists of token ids into batches, but reads only so many. Tensors it takes as they are.
        if args.windows <= inputs.WINDOWS and max(window.shape[1] for window in data) <= inputs.LENGTH:
            data = [window[0].tolist() for window in data]
    return {"calibration": data, "activations": args.activations, "min_sqnr": args.min_sqnr, "smooth": args.smooth}


def placement(args: argparse.Namespace) -> tuple[torch.device, torch.dtype]:
    device = usable_device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if args.dtype is not None:
        return device, _DTYPES[args.dtype]
    if device.type != "cuda":
        return device, torch.float32
    return device, torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
