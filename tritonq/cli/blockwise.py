"""Convert a model that is too large to hold in float, one block at a time."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

import tritonq
from tritonq.calibration.batches import call, temporary_eval_mode
from tritonq.cli import loading
from tritonq.conversion.analysis.example import made_up
from tritonq.core.errors import InputError
from tritonq.integrations import offload
from tritonq.nn.layer import int8_layers


def convert_blockwise(name: str, skeleton: Any, dtype: Any, device: torch.device, scratch: Path, format: Any) -> Any:
    """The result is on the CPU. `device` does the arithmetic, and `scratch` takes blocks that have to be rearranged."""
    model = _convert(name, skeleton, dtype, device, scratch, format, set())
    if direct := _read_directly(model):
        del model
        return _convert(name, skeleton, dtype, device, scratch, format, direct)
    return model


def _read_directly(model: nn.Module) -> set[str]:
    """The int8 layers whose weight the model computes with. A block on its own does not show them."""
    if (example := made_up(model)) is None:
        return set()
    with example.subject(model) as subject, temporary_eval_mode(subject):
        with suppress(InputError):  # it wants other inputs
            call(subject, example.batches[0], example.label)
        return {path for path, layer in int8_layers(subject).items() if layer.is_read_directly}


def _convert(
    name: str, skeleton: Any, dtype: Any, device: torch.device, scratch: Path, format: Any, direct: set[str]
) -> Any:
    """transformers leaves the blocks on disk. Each is fetched, converted, and its float weights dropped."""
    places = _places(skeleton, "")
    with loading.loading(name), _quiet("accelerate.big_modeling"):
        model = type(skeleton).from_pretrained(name, dtype=dtype, device_map=places, offload_folder=scratch)
    with warnings.catch_warnings(action="ignore", category=tritonq.TritonqWarning):  # the last call repeats them
        for path in tqdm([path for path, place in places.items() if place == "disk"], desc="Converting", unit="block"):
            offload.bring_back(block := model.get_submodule(path))
            own = [each.removeprefix(f"{path}.") for each in direct if each.startswith(f"{path}.")]
            tritonq.convert(block.to(device), fuse=False, exclude=own, format=format).cpu()
    offload.bring_back(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nothing to convert")
        return tritonq.convert(model, format=format)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """accelerate would warn that weights are offloaded, which the user has not asked for and will not see."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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
