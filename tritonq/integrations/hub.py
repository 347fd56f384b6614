"""Models from transformers: their configs as data, and their skeletons from that."""

import copy
import json
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import files
from tritonq.checkpoint.restore import TRANSIENT, Contents, rehearse, transient_buffers
from tritonq.checkpoint.structure import hollow
from tritonq.core.errors import CheckpointError

GENERATION = "generation_config.json"

#: A config may ask for this much in buffers that no file holds, such as tables of positions.
_MOST_TRANSIENT_BYTES = 4 << 30


def is_pretrained(model: nn.Module) -> bool:
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def configs_of(model: Any) -> dict[str, Any]:
    """What config.json and generation_config.json hold, by those names."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    found = {files.CONFIG: json.loads(config.to_json_string())}
    found[files.CONFIG].pop("transformers_weights", None)
    if model.can_generate():
        found[GENERATION] = json.loads(model.generation_config.to_json_string())
    return found


def configs_in(folder: Path) -> dict[str, Any]:
    return {name: files.read_json(folder / name) for name in (files.CONFIG, GENERATION) if (folder / name).exists()}


def check_no_float_model(folder: Path) -> None:
    """Our config.json would take the place of its."""
    weights = (files.WEIGHTS, files.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
    if (folder / files.CONFIG).exists() and any((folder / name).exists() for name in weights):
        if quantization_of(files.read_json(folder / files.CONFIG)) is None:
            raise CheckpointError(
                f"{folder} holds a float model, which saving there would spoil; choose another folder"
            )


def quantization_of(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or config.get("compression_config")


def skeleton(configs: Mapping[str, Any], tensor_count: int, real_buffers: bool = False) -> Any:
    """The float model, with its parameters on the meta device. No code from the checkpoint runs."""
    try:
        import transformers
    except ImportError as error:
        raise CheckpointError("to build its model takes transformers: install tritonq's `hf` extra") from error
    ours = ("quantization_config", "compression_config", "transformers_weights")
    data = {key: value for key, value in configs[files.CONFIG].items() if key not in ours}
    name = (data.get("architectures") or [None])[0]
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(f"transformers has no model {name!r}; pass one to load into")
    _check_depth(data, tensor_count)
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
        is_ours = parameter is not None and not parameter.is_meta and threading.get_ident() == thread
        return hollow(parameter) if is_ours else None

    try:
        config = kind.config_class.from_dict(copy.deepcopy(data))  # type: ignore[attr-defined]
        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            with torch.device("cpu" if real_buffers else "meta"), torch.random.fork_rng([]):
                model = from_config(kind, config).eval()
        model.tie_weights()  # early 5.x skips that on the meta device
    except Exception as error:  # configs validate themselves, with error types of their own
        raise CheckpointError(f"its config does not make a {name} ({type(error).__name__}: {error})") from error
    if GENERATION in configs and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(copy.deepcopy(configs[GENERATION]))
    return model


def _check_depth(config: Mapping[str, Any], tensor_count: int) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value, tensor_count)
        elif key.endswith(("layers", "n_layer")) and isinstance(value, int) and value > max(tensor_count, 1024):
            raise CheckpointError(
                f"its config declares {key} = {value}, and its files hold only {tensor_count} tensors"
            )


def with_buffers(model: nn.Module, configs: Mapping[str, Any], contents: Contents) -> Contents:
    """`contents` with the buffers that `model` lacks and that its config determines."""
    buffers = transient_buffers(model)
    lacking = {name: own for name, own in buffers.items() if own.is_meta and TRANSIENT + name not in contents.tensors}
    if not lacking or files.CONFIG not in configs:
        return contents
    rehearse(model, contents)  # the config's sizes are now known to be the file's
    if (size := sum(buffer.nbytes for buffer in lacking.values())) > _MOST_TRANSIENT_BYTES:
        raise CheckpointError(f"its config asks for {size} bytes of buffers")
    made: dict[str, Tensor] = transient_buffers(skeleton(configs, len(contents.tensors), real_buffers=True))
    device = next(iter(contents.tensors.values())).device
    found = {TRANSIENT + name: made[name].to(device) for name in lacking if name in made}
    return contents._replace(tensors=contents.tensors | found)


def from_config(kind: Any, config: Any, **options: Any) -> Any:
    """A model with random weights. Only the auto classes have a public way to build one."""
    return _internal(kind, "from_config" if hasattr(kind, "from_config") else "_from_config")(config, **options)


def under_original_names(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames and merges the tensors of some models as it loads them, and servers expect the originals."""
    return _internal(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion")(model, tensors)


def _internal(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise CheckpointError(f"this version of transformers lacks `{name}`, which tritonq needs; upgrade tritonq")
    return getattr(owner, name)
