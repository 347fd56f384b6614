"""The files that a model from transformers needs beside its weights: tokenizer, chat template, pooling and licence."""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files, tokenizer, transformers_models
from tritonq.checkpoint.structure import on_meta
from tritonq.core.errors import CheckpointError
from tritonq.introspect import libraries, origin
from tritonq.nn.layer import int8_layers

#: sentence-transformers' list of the steps from text to an embedding. Each step but the first has a subfolder.
MODULES = "modules.json"

LICENCES = ("LICEN[CS]E*", "NOTICE*")
_EMBEDDER = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")

#: What to fetch from the hub, beside the tokenizer.
PATTERNS = (*LICENCES, *_EMBEDDER, "*.json", "[0-9]*_*/*.safetensors", "[0-9]*_*/*.bin")


def _steps(folder: Path) -> list[dict[str, Any]]:
    return files.read_json(folder / MODULES, list) if (folder / MODULES).exists() else []


def is_embedder(name: str, revision: str | None = None) -> bool:
    """Whether sentence-transformers pools the hidden states of this model, which then needs no head."""
    folder = origin.fetch(origin.Origin(name, revision), [MODULES], [MODULES])
    return any(step["type"].endswith(".Pooling") for step in _steps(folder))


def core_of(model: Any) -> nn.Module:
    """The transformers model within one of sentence-transformers', if it has all the int8 layers. Else `model`."""
    core: Any = getattr(model[0], "auto_model", None) if libraries.is_sentence_transformer(model) else None
    return (
        core if libraries.is_transformers_model(core) and len(int8_layers(core)) == len(int8_layers(model)) else model
    )


def write(model: Any, folder: Path, given_tokenizer: Any) -> str | None:
    """Write them into `folder`, from where the model was loaded. Returns what kept it from its own tokenizer."""
    fault = None
    if libraries.is_sentence_transformer(model) and core_of(model) is not model:
        model.save(str(folder), create_model_card=False)
        for path in (
            *folder.glob("model*.safetensors*"),
            folder / files.CONFIG,
            folder / transformers_models.GENERATION,
        ):
            path.unlink(missing_ok=True)
        for name in origin.tokenizer_files(folder) if given_tokenizer is not None else ():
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
    # It is written anew and not copied, so that a later `save_pretrained` of the user's own replaces every file of it.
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
    """If `model` is sentence-transformers' and `folder` is laid out for it: the state of each step after the first."""
    if not (libraries.is_sentence_transformer(model) and (steps := _steps(folder))):
        return None
    if len(steps) != len(model):
        raise CheckpointError(f"its {MODULES} has {len(steps)} modules, and the model has {len(model)}")
    found = {}
    for module, step in list(zip(model, steps, strict=True))[1:]:
        if module.state_dict():
            found[module] = files.read_tensors(
                [files.inside(folder, step["path"]) / files.WEIGHTS], torch.device("cpu")
            )
            on_meta(module).load_state_dict(found[module], assign=True)  # it raises if they do not fit
    return found
