"""The short description of a checkpoint: its `quantization_config`, and the start of its tritonq.json."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from tritonq.core.errors import CheckpointError
from tritonq.nn.layer import int8_layers

FORMAT = "tritonq"
VERSION = 2
NOTE = "This model is int8. Install tritonq, and import tritonq before you load it."

_RANGES = re.compile(r"\{(\d+(?:\.\.\d+)?(?:,\d+(?:\.\.\d+)?)*)\}")

#: The largest mixtures of experts have some 70,000 layers, with names of 60 characters.
_MOST_NAMES = 1 << 20
_MOST_CHARACTERS = 1 << 27


def header_of(model: nn.Module, structure: Mapping[str, Any], identity: str) -> dict[str, Any]:
    """The model's `quantization_config`. Layers that are stored alike share one entry of `layers`."""
    groups: list[tuple[dict[str, Any], list[str]]] = []
    layers = int8_layers(model)
    for name, entry in _entries(structure).items():
        entry["rotation"] = int(layers[name].rotation)
        if not any(entry == other for other, _ in groups):
            groups.append((entry, []))
        next(names for other, names in groups if other == entry).append(name)
    described = [entry | {"names": folded(names)} for entry, names in groups]
    return {"quant_method": FORMAT, "version": VERSION, "note": NOTE, "id": identity, "layers": described}


def is_ours(header: object) -> bool:
    return isinstance(header, Mapping) and header.get("quant_method") == FORMAT


def check_header(header: Mapping[str, Any]) -> None:
    if not is_ours(header):
        raise CheckpointError("its tritonq.json is not that of a tritonq checkpoint")
    if header.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"it has format version {header.get('version')!r}, and this tritonq reads 1 to {VERSION}; upgrade tritonq"
        )


def layers_in(header: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The `kind` and the `optional` tensors of each module that has codes; from version 2 on, its `rotation` too."""
    check_header(header)
    if header["version"] == 1:
        return _entries(header["structure"])
    _check_count(pattern for group in header["layers"] for pattern in group["names"])
    entries = [{key: value for key, value in group.items() if key != "names"} for group in header["layers"]]
    groups = zip(entries, header["layers"], strict=True)
    return {name: entry for entry, group in groups for name in unfolded(group["names"])}


def _entries(structure: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A projection has the kind of the attention or the experts that it belongs to."""
    layers = structure["layers"]
    return {
        name: (layers.get(name) or layers.get(name.rpartition(".")[0]) or {"kind": "other"})
        | {"optional": list(entry["optional"])}
        for name, entry in structure["buffers"].items()
    }


def folded(names: Iterable[str]) -> list[str]:
    """Merge names that differ in a number into one pattern, such as `layers.{0..3,7}.up_proj`."""
    paths = [tuple(name.split(".")) for name in names]
    for at in reversed(range(max(map(len, paths), default=0))):
        groups: dict[tuple[Any, ...], list[int]] = {}
        for path in paths:
            if at < len(path) and re.fullmatch("0|[1-9][0-9]*", path[at]):
                groups.setdefault((*path[:at], None, *path[at + 1 :]), []).append(int(path[at]))
            else:
                groups[path] = []
        paths = [tuple(_ranges(numbers) if part is None else part for part in path) for path, numbers in groups.items()]
    return [".".join(path) for path in paths]


def _ranges(numbers: list[int]) -> str:
    steps = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in steps]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"


def unfolded(patterns: Iterable[str]) -> list[str]:
    def names(pattern: str) -> Iterable[str]:
        parts = _RANGES.split(pattern)  # text and ranges in turn
        choices = ([str(n) for run in _runs(part) for n in run] if at % 2 else [part] for at, part in enumerate(parts))
        return map("".join, itertools.product(*choices))

    _check_count(patterns := list(patterns))
    return [name for pattern in patterns for name in names(pattern)]


def _runs(ranges: str) -> list[range]:
    runs = [range(int(ends[0]), int(ends[-1]) + 1) for ends in (run.split("..") for run in ranges.split(","))]
    if not all(runs):
        raise CheckpointError(f"its quantization_config has a range of layers that is empty: {{{ranges:.100}}}")
    return runs


def _check_count(patterns: Iterable[str]) -> None:
    """Refuse patterns that would expand to too many names or characters, without expanding them."""
    names = characters = 0
    for pattern in patterns:
        parts = _RANGES.split(pattern)
        ranges = [_runs(part) for part in parts[1::2]]
        sizes = [min(sum(run.stop - run.start for run in runs), _MOST_NAMES + 1) for runs in ranges]
        count = math.prod(sorted(sizes)[-21:])  # so many factors of 2 are past the limit, and factors of 1 do not count
        length = sum(map(len, parts[::2])) + sum(len(str(max(run.stop for run in runs))) for runs in ranges)
        names, characters = names + count, characters + count * length
        if names > _MOST_NAMES or characters > _MOST_CHARACTERS:
            raise CheckpointError(
                f"its quantization_config names more than {_MOST_NAMES} layers, or {_MOST_CHARACTERS} characters"
            )
