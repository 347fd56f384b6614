"""Our own format: tritonq.json beside safetensors shards. docs/formats.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files
from tritonq.checkpoint.draft import drafting
from tritonq.checkpoint.restore import TRANSIENT, Contents, transient_buffers
from tritonq.checkpoint.structure import structure_of
from tritonq.core.errors import CheckpointError, InputError
from tritonq.integrations import hub

FORMAT = "tritonq"
VERSION = 1
MANIFEST = "tritonq.json"


def header_of(model: nn.Module) -> dict[str, Any]:
    """It is also the `quantization_config` of a transformers model."""
    return {"quant_method": FORMAT, "version": VERSION, "structure": structure_of(model)}


def check_header(header: Mapping[str, Any]) -> None:
    if header.get("quant_method") != FORMAT:
        raise CheckpointError(f"its {MANIFEST} is not that of a tritonq checkpoint")
    if header.get("version") != VERSION:
        raise CheckpointError(
            f"it has format version {header.get('version')!r}, and this tritonq reads {VERSION}; upgrade tritonq"
        )


def distinct_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The model's tensors, each once, and the name that each of the other names of a tied one is stored under."""
    tensors, aliases, first = {}, {}, {}  # type: ignore[var-annotated]
    state = model.state_dict(keep_vars=True) | {TRANSIENT + name: own for name, own in transient_buffers(model).items()}
    for name, tensor in state.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout != torch.strided:
            raise InputError(f"{name!r} is not a plain tensor with values, so the model cannot be saved")
        stored = first.setdefault((tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()), name)
        if stored == name or not tensor.numel():
            tensors[name] = tensor
        else:
            aliases[name] = stored
    return tensors, aliases


def save(model: nn.Module, folder: Path) -> None:
    header, (tensors, aliases) = header_of(model), distinct_tensors(model)
    configs = hub.configs_of(model) if hub.is_pretrained(model) else {}
    if configs:
        hub.check_no_float_model(folder)
    obsolete = _files_in(folder)
    with drafting(folder) as draft:
        places = draft.write_tensors(tensors)
        own = {"shards": sorted(set(places.values())), "aliases": aliases, "configs": configs}
        if configs:
            weights = {name: file for name, file in places.items() if not name.startswith(TRANSIENT)}
            own["index"] = draft.write_json({"metadata": {}, "weight_map": weights}, ".safetensors.index.json")
        draft.write_json(header | own, ".manifest", MANIFEST)
        for name, config in configs.items():
            extra = (
                {"quantization_config": header, "transformers_weights": own["index"]} if name == files.CONFIG else {}
            )
            draft.write_json(config | extra, f".{name}.draft", name)
        draft.commit(obsolete)


def _files_in(folder: Path) -> list[Path]:
    """Those that an earlier `save` wrote there."""
    try:
        manifest = files.read_json(folder / MANIFEST)
        names = [*manifest["shards"], manifest.get("index")]
        return [files.inside(folder, name) for name in names if str(name).startswith("tritonq-")]
    except (CheckpointError, KeyError, TypeError):
        return []


def load(folder: Path, device: torch.device) -> tuple[Contents, dict[str, Any]]:
    """With the configs of a transformers model."""
    manifest = files.read_json(folder / MANIFEST)
    check_header(manifest)
    tensors = files.read_tensors([files.inside(folder, name) for name in manifest["shards"]], device)
    tensors |= {name: tensors[stored] for name, stored in manifest["aliases"].items() if stored in tensors}
    return Contents(manifest["structure"], tensors), manifest["configs"]
