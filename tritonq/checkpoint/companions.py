"""The files that a model from transformers needs beside its weights: tokenizer, chat template, pooling and licence."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files, tokenizer, transformers_models
from tritonq.core.errors import CheckpointError, reraised
from tritonq.introspect import libraries, origin
from tritonq.introspect.copies import on_meta
from tritonq.nn.layer import int8_layers

#: sentence-transformers' list of the steps from text to an embedding. Each step but the first has a subfolder.
MODULES = "modules.json"

LICENCES = ("LICEN[CS]E*", "NOTICE*")
_SETTINGS = "config_sentence_transformers.json"
_EMBEDDER = (MODULES, _SETTINGS, "sentence_*_config.json")

#: What to fetch from the hub, beside the tokenizer.
PATTERNS = (*LICENCES, *_EMBEDDER, "*.json", "[0-9]*_*/*.safetensors", "[0-9]*_*/*.bin")


def _steps(folder: Path) -> list[dict[str, Any]]:
    return files.read_json(folder / MODULES, list) if (folder / MODULES).exists() else []


def is_embedder(name: str, revision: str | None = None) -> bool:
    """Whether sentence-transformers pools the hidden states of this model, which then needs no head."""
    folder = origin.fetch(origin.Origin(name, revision), [MODULES], [MODULES])
    return any(step["type"].endswith(".Pooling") for step in _steps(folder))


def load_embedder(folder: Path, device: torch.device) -> nn.Module:
    """The sentence-transformers model in `folder`. That library refuses steps that are not its own."""
    try:
        import sentence_transformers
    except ImportError as error:
        raise CheckpointError("to build its model takes sentence-transformers: install that") from error
    settings = files.read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    kind = getattr(sentence_transformers, name := settings.get("model_type", "SentenceTransformer"), None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Sequential)):
        raise CheckpointError(f"sentence-transformers has no model {name!r}; pass one to load into")
    for step in (step for step in _steps(folder) if step["path"]):
        files.inside(folder, step["path"])  # it raises for a path that leads elsewhere
    with reraised(CheckpointError, "sentence-transformers cannot load it"):
        return kind(str(folder), device=str(device)).eval()  # type: ignore[call-overload]


def core_of(model: Any) -> nn.Module:
    """The transformers model inside a sentence-transformers one, if it has all the int8 layers; otherwise `model`."""
    core: Any = getattr(model[0], "auto_model", None) if libraries.is_sentence_transformer(model) else None
    if libraries.is_transformers_model(core) and len(int8_layers(core)) == len(int8_layers(model)):
        return core
    return model


def write(model: Any, folder: Path, given_tokenizer: Any) -> str | None:
    """Write the companion files into `folder`. Returns the error, if the model's tokenizer could not be loaded."""
    fault = None
    if libraries.is_sentence_transformer(model) and core_of(model) is not model:
        model.save(str(folder), create_model_card=False)
        weights = folder.glob("model*.safetensors*")
        for path in (*weights, folder / files.CONFIG, folder / transformers_models.GENERATION):
            path.unlink(missing_ok=True)
        if given_tokenizer is not None:
            for name in origin.tokenizer_files(folder):
                (folder / name).unlink()
    elif libraries.is_transformers_model(model):
        if is_remote := type(model).__module__.startswith("transformers_modules."):  # its user has trusted that code
            sys.modules["transformers.dynamic_module_utils"].custom_object_save(model, folder)
            sys.modules["transformers.dynamic_module_utils"].custom_object_save(model.config, folder)
        try:
            if (known := origin.origin_of(model)) is not None:
                _copy(origin.fetch(known, [*PATTERNS, *(["*.py"] if is_remote else [])], []), folder)
                if given_tokenizer is None:
                    given_tokenizer = tokenizer.load(origin.tokenizer_folder(known), is_remote)
        except CheckpointError as error:
            fault = str(error)
    # The tokenizer is saved and not copied, so that the user's later `save_pretrained` replaces all its files.
    if given_tokenizer is not None:
        given_tokenizer.save_pretrained(folder)
    return fault


def _copy(source: Path, folder: Path) -> None:
    for path in (path for pattern in (*LICENCES, *_EMBEDDER) for path in source.glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)
    for step in (step for step in _steps(source) if step["path"]):
        if (path := files.inside(source, step["path"])).is_dir():
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)


def later_steps(model: Any, folder: Path) -> Mapping[nn.Module, dict[str, Tensor]] | None:
    """The state dict of each sentence-transformers step after the first. None for any other model or folder."""
    if not (libraries.is_sentence_transformer(model) and (steps := _steps(folder))):
        return None
    if len(steps) != len(model):
        raise CheckpointError(f"its {MODULES} has {len(steps)} modules, and the model has {len(model)}")
    states = {}
    for module, step in list(zip(model, steps, strict=True))[1:]:
        if module.state_dict():
            weights = files.inside(folder, step["path"]) / files.WEIGHTS
            states[module] = files.read_tensors([weights], torch.device("cpu"))
            on_meta(module).load_state_dict(states[module], assign=True)  # it raises if they do not fit
    return states
