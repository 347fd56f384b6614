"""What the safetensors files of our format hold. Their metadata describes the whole model, whoever wrote them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files
from tritonq.checkpoint.header import FORMAT, check_header, header_of
from tritonq.checkpoint.restore import TRANSIENT, Contents, transient_buffers
from tritonq.checkpoint.structure import structure_of
from tritonq.conversion.patches import undo_rescaling
from tritonq.core.errors import CheckpointError, InputError

_ID = "tritonq.id"


class Packed(NamedTuple):
    """A model, ready to be written."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    def state_dict(self) -> dict[str, Tensor]:
        """For `save_pretrained`, whose files are also read with `load_state_dict`."""
        return {name: tensor for name, tensor in self.tensors.items() if not name.startswith(TRANSIENT)}


def distinct_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The model's tensors, each once, and a map from each other name of a tied tensor to its stored name."""
    tensors, aliases, first = {}, {}, {}  # type: ignore[var-annotated]
    state = model.state_dict(keep_vars=True)
    state = state | {TRANSIENT + name: buffer for name, buffer in transient_buffers(model).items()}
    followers = getattr(model, "all_tied_weights_keys", ())  # such as a head, which a reader may leave out
    for name, tensor in sorted(state.items(), key=lambda item: item[0] in followers):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name!r} is not a plain tensor with values, so the model cannot be saved")
        stored = first.setdefault((tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if stored == name or not tensor.numel():
            tensors[name] = tensor.detach()
        else:
            aliases[name] = stored
    return tensors, aliases


def guard_ranks(structure: Mapping[str, Any]) -> dict[str, int]:
    """The names of the float weights that codes have replaced, with their numbers of dimensions.

    An empty tensor is stored under each. A reader that does not know tritonq would take a missing weight for one to
    fill at random, but it stops at a weight of the wrong shape.
    """
    ranks = {}
    for name, entry in structure["buffers"].items():
        if "owner" in structure["layers"].get(name, ()):  # a tied weight is not on disk, and vLLM would untie it
            continue
        is_parameter = structure["layers"].get(name.rpartition(".")[0], {}).get("kind") == "experts"
        ranks[name if is_parameter else f"{name}.weight".lstrip(".")] = len(entry["shape"])
    return ranks


def pack(model: nn.Module, **facts: object) -> Packed:
    """Prepare `model` for writing. `facts` are stored in the metadata, beside the structure."""
    undo_rescaling(model)
    structure, (tensors, aliases) = structure_of(model), distinct_tensors(model)
    guards = {name: torch.empty((0,) * rank, dtype=torch.int8) for name, rank in guard_ranks(structure).items()}
    tensors = guards | tensors
    description = json.dumps({"structure": structure, "aliases": aliases} | facts, separators=(",", ":"))
    metadata = files.metadata_for(tensors) | {FORMAT: description}
    metadata[_ID] = identity_of(metadata)
    return Packed(header_of(model, structure, metadata[_ID]), tensors, metadata)


def identity_of(metadata: Mapping[str, str]) -> str:
    text = metadata.get(FORMAT, "") + metadata.get(files.CHECKSUMS, "")
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def description_in(paths: Sequence[Path], header: Mapping[str, Any]) -> dict[str, Any]:
    """The structure, aliases and facts of a checkpoint. Raises if one of `paths` does not belong to `header`."""
    check_header(header)
    if header["version"] == 1:
        return {"structure": header["structure"], "aliases": header.get("aliases", {})}
    if not paths:
        raise CheckpointError("it names no safetensors file")
    identity = header.get("id") or files.metadata_in(paths[0]).get(_ID)
    for path in paths:
        if identity_of(metadata := files.metadata_in(path)) != identity:
            raise CheckpointError(
                f"{path} does not belong to this checkpoint: it is damaged, rewritten or from another save"
            )
    return files.parse_json(metadata[FORMAT], f"the description in {path}")


def contents_of(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Contents:
    guards = guard_ranks(description["structure"])
    state = {name: tensor for name, tensor in tensors.items() if name not in guards or tensor.numel()}
    state |= {name: state[stored] for name, stored in description["aliases"].items() if stored in state}
    return Contents(description["structure"], state)
