"""The files that a model from transformers needs beside its weights: tokenizer, chat template, pooling and licence."""

import fnmatch
import re
import shutil
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files
from tritonq.checkpoint.structure import on_meta
from tritonq.core.errors import CheckpointError, InputError, TritonqWarning, first_line
from tritonq.integrations import hub
from tritonq.nn.layer import int8_layers

#: sentence-transformers' list of the steps from text to an embedding. Each step but the first has a subfolder.
MODULES = "modules.json"

_PROCESSOR = ("tokenizer*", "vocab*", "*processor_config.json", "*.model", "*.spm", "*.tiktoken", "tekken.json")
_COPIED = ("LICEN[CS]E*", "NOTICE*", MODULES, "config_sentence_transformers.json", "sentence_*_config.json")

#: What to fetch from the hub. A processor also reads files of other names.
PATTERNS = (*_PROCESSOR, *_COPIED, "*.json", "*.jinja", "*.txt", "*.codes", "[0-9]*_*/*.safetensors", "[0-9]*_*/*.bin")


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not Path(name).exists()


def fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder `name`, or the one in the hub's cache into which its files that match have been fetched."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_name(name):
        raise CheckpointError(f"there is no folder {name}")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the hub and its HTTP client have error types of their own
        raise CheckpointError(f"{name} is no folder, and cannot be had from the hub: {first_line(error)}") from error


def _steps(folder: Path) -> list[dict[str, Any]]:
    return files.read_json(folder / MODULES, list) if (folder / MODULES).exists() else []


def is_embedder(name: str, revision: str | None = None) -> bool:
    """Whether sentence-transformers pools the hidden states of this model, which then needs no head."""
    return any(step["type"].endswith(".Pooling") for step in _steps(fetch(name, revision, [MODULES])))


def _is_pipeline(model: nn.Module) -> bool:
    """Whether it is one of sentence-transformers' models, each a sequence of steps."""
    is_theirs = any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__)
    return is_theirs and isinstance(model, nn.Sequential)


def core_of(model: Any) -> nn.Module:
    """The transformers model within one of sentence-transformers', if it has all the int8 layers. Else `model`."""
    core: Any = getattr(model[0], "auto_model", None) if _is_pipeline(model) else None
    return core if hub.is_pretrained(core) and len(int8_layers(core)) == len(int8_layers(model)) else model


def guard(model: nn.Module) -> None:
    """sentence-transformers reads int8 layers only through transformers. Have it refuse to save any others."""
    for part in filter(_is_pipeline, model.modules()):
        inner = {id(layer) for own in filter(hub.is_pretrained, part.modules()) for layer in int8_layers(own).values()}
        if vars(part).get("save") is refuse_to_save:
            del vars(part)["save"]
        if any(id(layer) not in inner for layer in int8_layers(part).values()):
            vars(part)["save"] = refuse_to_save


def refuse_to_save(*_: Any, **__: Any) -> None:
    raise InputError(
        "sentence-transformers cannot read int8 layers in its own modules, such as Dense; "
        "keep them float with convert(exclude=...), or use tritonq.save and tritonq.load(path, model)"
    )


def write(model: Any, folder: Path) -> bool:
    """Write them into `folder`, from where the model was loaded. False if there is no such place."""
    if _is_pipeline(model):
        model.save(str(folder), create_model_card=False)
        for path in (*folder.glob("model*.safetensors*"), folder / files.CONFIG, folder / hub.GENERATION):
            path.unlink(missing_ok=True)
        return True
    if not hub.is_pretrained(model):
        return False
    if is_remote := type(model).__module__.startswith("transformers_modules."):  # its user has trusted that code
        sys.modules["transformers.dynamic_module_utils"].custom_object_save(model, folder)
        sys.modules["transformers.dynamic_module_utils"].custom_object_save(model.config, folder)
    if not (name := str(model.config.name_or_path or "")):
        return False
    try:
        source = fetch(name, getattr(model.config, "_commit_hash", None), [*PATTERNS, *["*.py"] * is_remote])
        _copy(source, folder, is_remote)
    except Exception as error:  # a tokenizer may need a library that is not there
        message = f"no tokenizer or processor is saved with the model, so save yours there: {first_line(error)}"
        warnings.warn(message, TritonqWarning, stacklevel=4)
        return False
    return True


def _copy(source: Path, folder: Path, is_remote: bool) -> None:
    def matching(patterns: Sequence[str]) -> list[Path]:
        paths = (path for path in source.iterdir() if path.is_file())
        return [path for path in paths if any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns)]

    for path in matching(_COPIED):
        shutil.copyfile(path, folder / path.name)
    for step in (step for step in _steps(source) if step["path"]):
        if (path := files.inside(source, step["path"])).is_dir():
            shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile)
    # It is written anew and not copied, so that a later `save_pretrained` of the user's own replaces every file of it.
    if matching(_PROCESSOR):
        processor = sys.modules["transformers"].AutoProcessor.from_pretrained(source, trust_remote_code=is_remote)
        processor.save_pretrained(folder)


def later_steps(model: Any, folder: Path) -> Mapping[nn.Module, dict[str, Tensor]] | None:
    """If `model` is sentence-transformers' and `folder` is laid out for it: the state of each step after the first."""
    if not (_is_pipeline(model) and (steps := _steps(folder))):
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
