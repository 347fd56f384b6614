"""Read a diffusers model's config as data, and build the model from that."""

import functools
import json
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from tritonq.checkpoint import files
from tritonq.core.errors import CheckpointError
from tritonq.introspect import libraries

WEIGHTS = "diffusion_pytorch_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"

#: The list of a pipeline's components, each of which has a subfolder.
PIPELINE = "model_index.json"


def describes(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config


def configs_of(model: Any) -> dict[str, Any]:
    """The contents of config.json, under that name. Empty for a model that is not from diffusers."""
    if not libraries.is_diffusers_model(model):
        return {}
    config = json.loads(model.to_json_string())
    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "_name_or_path")}
    return {files.CONFIG: settings}


def library() -> ModuleType:
    try:
        import diffusers
    except ImportError as error:
        raise CheckpointError("to build its model takes diffusers: install that") from error
    return diffusers


def builder(config: Mapping[str, Any]) -> Callable[[], Any]:
    return functools.partial(model_class(config).from_config, dict(config))


def model_class(config: Mapping[str, Any]) -> Any:
    diffusers, name = library(), config["_class_name"]
    kind: Any = getattr(diffusers, name, None) if isinstance(name, str) and name.isidentifier() else None
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise CheckpointError(f"diffusers has no model {name!r}; pass one to load into")
    return kind
