"""Statistics in the form that the SmoothQuant repository publishes: each layer's name with its input's maxima."""

import inspect
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.channels import Channels
from tritonq.calibration.observe import Group, Site
from tritonq.core.errors import InputError


def as_maxima(model: nn.Module, calibration: Any) -> Mapping[str, Any] | None:
    """`calibration` if it is such a dict, or the dict in the file that it names. None for anything else."""
    if _names_maxima(calibration):
        try:
            maxima = torch.load(calibration, map_location="cpu", weights_only=True)
        except Exception as error:  # pickle and zip each have error types of their own
            cause = error.strerror if isinstance(error, OSError) else "it is not a dict of tensors saved by torch.save"
            raise InputError(f"cannot read maxima from {os.fspath(calibration)}: {cause}") from error
        if not isinstance(maxima, Mapping):
            raise InputError(f"{os.fspath(calibration)} holds a {type(maxima).__name__}, not a dict of maxima")
        return maxima
    if not isinstance(calibration, Mapping):
        return None
    # A dict may also be one batch of keywords, which have no dots and which `forward` knows.
    children = {name for name, _ in model.named_children()} - set(inspect.signature(model.forward).parameters)
    return calibration if any("." in str(key) or key in children for key in calibration) else None


def _names_maxima(calibration: Any) -> bool:
    """Whether it is the path of a file from `torch.save`: a .pt, .pth or zip file. Any other file holds text."""
    is_path = isinstance(calibration, str | os.PathLike)
    return is_path and (os.fspath(calibration).endswith((".pt", ".pth")) or zipfile.is_zipfile(calibration))


def groups_of(maxima: Mapping[str, Any], widths: Mapping[str, int]) -> list[Group]:
    """Group the layers that are in both `widths` and `maxima`. Siblings with equal maxima read one tensor."""
    groups: dict[tuple[str, bytes], Group] = {}
    for name, width in widths.items():
        if name not in maxima:
            continue
        peaks, channels = maxima[name], Channels(1, width)
        if not isinstance(peaks, Tensor) or peaks.shape != (width,):
            actual = f"shape {list(peaks.shape)}" if isinstance(peaks, Tensor) else f"a {type(peaks).__name__}"
            raise InputError(f"the maxima of layer {name!r} must be a tensor of {width} values, not {actual}")
        if (peaks < 0).any() or not channels.add(peaks.detach()[None]):
            raise InputError(f"the maxima of layer {name!r} must be finite and not negative")
        key = (name.rpartition(".")[0], channels.peaks.numpy().tobytes())
        groups.setdefault(key, Group([], channels)).sites.append(Site(name))
    if not groups:
        maxima_name, layer_name = next(iter(maxima), None), next(iter(widths), None)
        raise InputError(
            f"the maxima name no layer to convert: they have names like {maxima_name!r}, the model {layer_name!r}"
        )
    return list(groups.values())
