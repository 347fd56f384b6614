"""What `convert` and `report` do with a model or a pipeline from diffusers."""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

import tritonq
from tritonq.checkpoint import companions, diffusers_models, files, transformers_models
from tritonq.checkpoint.building import check_sizes
from tritonq.checkpoint.diffusers_models import PIPELINE
from tritonq.checkpoint.header import FORMAT, is_ours
from tritonq.checkpoint.io import cast
from tritonq.cli import arguments, loading
from tritonq.conversion.report import Report
from tritonq.core.errors import CheckpointError, InputError
from tritonq.introspect import origin

_SHARDS = diffusers_models.WEIGHTS.replace(".", "-*-of-*.")


def find(args: argparse.Namespace) -> Path | None:
    """The folder with the config of the model or the pipeline that the command names, if that is from diffusers."""
    with suppress(CheckpointError):  # transformers' loader names the fault
        folder = _fetch(args, files.CONFIG, PIPELINE)
        if is_pipeline(folder) or diffusers_models.describes(files.read_json(folder / files.CONFIG)):
            return folder
    return None


def is_pipeline(folder: Path) -> bool:
    """An early pipeline has its one model in the same folder, and counts as that model."""
    if not (folder / PIPELINE).exists():
        return False
    return not ((folder / files.CONFIG).exists() and diffusers_models.describes(files.read_json(folder / files.CONFIG)))


def converted(args: argparse.Namespace, folder: Path | None = None) -> nn.Module:
    """The model that the command names, or the one in `folder`, converted block by block."""
    if args.calibration is not None or args.format != FORMAT:
        flag = "--format" if args.calibration is None else "--calibration"
        raise InputError(f"{flag} is for models from transformers, and {args.model} is from diffusers")
    name = args.model if folder is None else str(folder)
    folder = folder or _fetch(args, files.CONFIG, diffusers_models.WEIGHTS, diffusers_models.INDEX, _SHARDS)
    if transformers_models.quantization_of(config := files.read_json(folder / files.CONFIG)) is not None:
        raise InputError(f"{name} is quantized already; name the float model")
    check_sizes(config)
    device, dtype = arguments.placement(args)
    if args.dtype is None:
        dtype = files.main_dtype(filter(Path.exists, transformers_models.weights_of(folder, config)))
    options = {"smooth": args.smooth, "activations": args.activations, "min_sqnr": args.min_sqnr}
    with loading.loading(name):
        blockwise = tritonq.TritonqConfig(device=device, **options, **arguments.selection(args))
        kind = diffusers_models.model_class(config)
        return kind.from_pretrained(name, revision=args.revision, torch_dtype=dtype, quantization_config=blockwise)


def convert_pipeline(args: argparse.Namespace, checked_report: Callable[[nn.Module], Report]) -> dict[str, Report]:
    """Write a copy of the pipeline with int8 denoisers. It appears at `args.out` only once it is whole."""
    out = args.out.resolve()
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{args.out} is not empty; a pipeline needs a new folder")
    folder = _whole_pipeline(args)
    parts = _components(folder)
    if not (denoisers := [name for name in parts if {"transformer", "unet"} & set(name.split("_"))]):
        raise InputError(f"{args.model} has no transformer or unet; name the folder of one of {', '.join(parts)}")
    if any(out.is_relative_to(path.resolve()) for path in parts.values()):
        raise InputError(f"{args.out} lies within a component of {args.model}; choose another folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tritonq-", dir=out.parent) as scratch:
        draft, reports = Path(scratch, "pipeline"), {}
        for name in denoisers:
            model: Any = converted(args, parts.pop(name))
            reports[name] = checked_report(model)
            model.save_pretrained(draft / name)  # a pipeline downloads only the weights that have diffusers' names
            del model
        for name, path in parts.items():
            shutil.copytree(path, draft / name, copy_function=shutil.copyfile)
        for path in (path for pattern in (PIPELINE, *companions.LICENCES) for path in folder.glob(pattern)):
            if path.is_file():
                shutil.copyfile(path, draft / path.name)
        draft.replace(out)
    return reports


def reports(args: argparse.Namespace, folder: Path) -> dict[str, Report]:
    """The report of each int8 component of a pipeline, or that of a model under the name ""."""
    places = _components(folder := _whole_pipeline(args)) if is_pipeline(folder) else {"": folder}
    (device, dtype), result = arguments.placement(args), {}
    for name, path in places.items():
        config = transformers_models.configs_in(path).get(files.CONFIG, {})
        if is_ours(transformers_models.quantization_of(config)):
            model = tritonq.load(path if name else args.model, device=device, revision=args.revision)
            if args.dtype is not None:
                cast(model, dtype)
            result[name] = tritonq.report(model)
    return result


def _fetch(args: argparse.Namespace, *patterns: str) -> Path:
    return origin.fetch(origin.Origin(args.model, args.revision), patterns, patterns)


def _whole_pipeline(args: argparse.Namespace) -> Path:
    if Path(args.model).is_dir():
        return Path(args.model)
    with loading.loading(args.model):
        return Path(diffusers_models.library().DiffusionPipeline.download(args.model, **arguments.source(args)))


def _components(folder: Path) -> dict[str, Path]:
    """The subfolder of each component. One that the pipeline goes without is listed as [null, null]."""
    listed = files.read_json(folder / PIPELINE).items()
    names = [name for name, kind in listed if isinstance(kind, list) and len(kind) == 2 and isinstance(kind[0], str)]
    paths = {name: files.inside(folder, name) for name in names if not name.startswith("_")}
    if missing := [path for path in paths.values() if not path.is_dir()]:
        raise CheckpointError(f"{missing[0]} is missing, which {PIPELINE} lists")
    return paths
