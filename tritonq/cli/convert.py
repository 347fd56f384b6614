"""Convert a model and save it. Without calibration it goes block by block, and never holds the float weights whole."""

import argparse
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

import tritonq
from tritonq.checkpoint import hub
from tritonq.cli import arguments, loading
from tritonq.config import FORMATS
from tritonq.conversion import offload
from tritonq.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--format", choices=FORMATS, default="tritonq", help="(%(default)s)")
    arguments.add_calibration_arguments(parser)
    arguments.add_common_arguments(parser, default_dtype="the checkpoint's")


def run(args: argparse.Namespace) -> None:
    device, dtype = arguments.placement(args)
    if args.out.exists() and not args.out.is_dir():
        raise InputError(f"{args.out} is a file; name a folder to write")
    hub.check_no_float_model(args.out)
    config, options = loading.load_config(args.model), {"format": args.format}
    with loading.loading(args.model) as transformers:
        kind = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0])
        try:
            processor = transformers.AutoProcessor.from_pretrained(args.model)
        except Exception:  # a model may come without one
            processor = None
    if args.calibration is not None or args.activations == "static" or args.min_sqnr is not None:
        options |= arguments.calibration_options(args, config.get_text_config())
        with loading.loading(args.model):
            model = kind.from_pretrained(args.model, dtype=dtype if args.dtype else "auto").to(device)
        tritonq.convert(model, **options)
    else:
        model = _block_by_block(kind, config, args, dtype if args.dtype else "auto", options)
    tritonq.save(model, args.out, args.format)
    if processor is not None:
        processor.save_pretrained(args.out)

    summary = tritonq.report(model)
    if args.json:
        print(
            json.dumps({"model": args.model, "out": str(args.out), "format": args.format, "coverage": summary.coverage})
        )
    else:
        print(f"{summary}\n\nsaved in {args.out}")


def _block_by_block(kind: Any, config: Any, args: argparse.Namespace, dtype: Any, options: dict[str, Any]) -> Any:
    """transformers leaves the blocks on disk. Each is fetched, converted, and its float weights dropped."""
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as scratch:
        with loading.loading(args.model):
            with torch.device("meta"):
                places = _places(kind.from_config(config) if hasattr(kind, "from_config") else kind(config), "")
            model = kind.from_pretrained(args.model, dtype=dtype, device_map=places, offload_folder=scratch)
        with warnings.catch_warnings(action="ignore", category=tritonq.TritonqWarning):  # the last call repeats them
            for name in tqdm(
                [name for name, place in places.items() if place == "disk"], desc="Converting", unit="block"
            ):
                offload.bring_back(block := model.get_submodule(name))
                tritonq.convert(block, fuse=False, **options)
    offload.bring_back(model)
    vars(model).pop("hf_device_map", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nothing to convert")
        return tritonq.convert(model, **options)


def _places(module: nn.Module, path: str) -> dict[str, str]:
    """A device map with the members of the outermost lists of modules on disk."""
    prefix = f"{path}." if path else ""
    if type(module) is nn.ModuleList:  # a subclass, such as the list of a weight's parametrizations, holds tensors too
        return {prefix + name: "disk" for name, _ in module.named_children()}
    if not any(type(each) is nn.ModuleList for each in module.modules()):
        return {path: "cpu"}
    places = {prefix + name: "cpu" for name in (*module._parameters, *module._buffers)}
    for name, child in module.named_children():
        places |= _places(child, prefix + name)
    return places
