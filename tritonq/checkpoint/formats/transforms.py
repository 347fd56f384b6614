"""compressed-tensors' `transform_config`: Hadamard rotations of a layer's input or output, applied as it runs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonq.core import reference
from tritonq.core.config import BLOCK
from tritonq.core.errors import CheckpointError

#: The name of the scheme that we write.
SCHEME = "rotation"


class Transform(NamedTuple):
    name: str  # of the submodule that holds its matrix
    at_input: bool
    size: int | None  # of its blocks, if it has several
    targets: list[str]
    ignore: list[str]


def config_for(ignore: list[str]) -> dict[str, Any]:
    """The `transform_config` for our rotation, on every linear layer that is not in `ignore`."""
    layers = {"targets": ["Linear"], "ignore": ignore}
    steps = [layers | {"location": "input"}, layers | {"location": "weight_input", "inverse": True}]
    return {"config_groups": {SCHEME: {"type": "hadamard", "head_dim": BLOCK, "apply": steps}}}


def transforms_in(config: Mapping[str, Any]) -> Iterator[Transform]:
    """The transforms that run at inference. Those of weights are already applied to the stored weights."""
    if not (declared := config.get("transform_config")):
        return
    if not isinstance(declared.get("config_groups"), dict):
        raise CheckpointError("its transform_config has no config_groups")
    for name, scheme in declared["config_groups"].items():
        for step in (step for step in scheme.get("apply", ()) if not step["location"].startswith("weight_")):
            faults = {
                f"of the type {scheme['type']}": scheme["type"] != "hadamard",
                "that is randomized or learned": scheme.get("randomize") or scheme.get("requires_grad"),
                f"at {step['location']}": step["location"] not in ("input", "output"),
            }
            if any(faults.values()):
                fault = next(filter(faults.get, faults))
                raise CheckpointError(f"its transform_config has a transform {name!r} {fault}, which is not supported")
            patterns = (step["targets"], step.get("ignore") or [])
            lists = ([pattern] if isinstance(pattern, str) else pattern for pattern in patterns)
            yield Transform(f"{name}_{step['location']}", step["location"] == "input", scheme.get("head_dim"), *lists)


def rotated(x: Tensor, size: int) -> Tensor:
    """Each block of `size` channels times Sylvester's Hadamard matrix, normalised, which is its own inverse."""
    if size < 1 or size & (size - 1) or x.shape[-1] % size:
        raise CheckpointError(f"its transform_config rotates {x.shape[-1]} channels in blocks of {size}")
    return reference.rotate(x.float(), size)


def matrix(size: int) -> Tensor:
    """The Hadamard matrix as compressed-tensors stores it: ones and minus ones."""
    return rotated(torch.eye(size), size).sign()
