"""Read a transformers model's configs as data, and build the model without weights from them."""

import copy
import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tritonq.checkpoint import diffusers_models, files, shards
from tritonq.checkpoint.building import check_sizes, without_weights
from tritonq.checkpoint.header import FORMAT, NOTE
from tritonq.checkpoint.restore import TRANSIENT, Contents, dry_run_load, named, transient_buffers
from tritonq.core.errors import CheckpointError, reraised
from tritonq.core.quiet import no_warnings
from tritonq.introspect import adapters, libraries
from tritonq.introspect.copies import meta_like

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


GENERATION = "generation_config.json"

#: A config may ask for this much in buffers that no file holds, such as tables of positions.
_MOST_TRANSIENT_BYTES = 4 << 30


def configs_of(model: "PreTrainedModel") -> dict[str, Any]:
    """What config.json and generation_config.json hold, by those names."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    configs = {files.CONFIG: json.loads(config.to_json_string())}
    configs[files.CONFIG].pop("transformers_weights", None)
    if model.can_generate():
        configs[GENERATION] = json.loads(model.generation_config.to_json_string())
    return configs


def configs_in(folder: Path) -> dict[str, Any]:
    return {name: files.read_json(folder / name) for name in (files.CONFIG, GENERATION) if (folder / name).exists()}


def has_float_model(folder: Path) -> bool:
    with suppress(CheckpointError):
        has_weights = any(any(folder.glob(pattern)) for pattern in ("*.safetensors", "*.bin"))
        return has_weights and quantization_of(files.read_json(folder / files.CONFIG)) is None
    return False


def weights_of(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    """The files that `from_pretrained` would read, whatever other weights lie beside them."""
    if (index := config.get("transformers_weights")) == NOTE or str(index).endswith(".json"):
        return files.shards_of_index(files.inside(folder, files.INDEX if index == NOTE else index))
    return files.shards_in(folder, diffusers_models.WEIGHTS if diffusers_models.describes(config) else files.WEIGHTS)


def quantization_of(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or config.get("compression_config")


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a config.json says of the float model."""
    ours = ("quantization_config", "compression_config", "transformers_weights")
    return {key: value for key, value in config.items() if key not in ours}


def _builder(config: dict[str, Any]) -> "Callable[[], PreTrainedModel]":
    try:
        import transformers
    except ImportError as error:
        raise CheckpointError("to build its model takes transformers: install tritonq's `hf` extra") from error
    name = (config.get("architectures") or [None])[0]
    kind: Any = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CheckpointError(f"transformers has no model {name!r}; pass one to load into")
    settings: Any = kind.config_class  # type: ignore[attr-defined]
    decode = getattr(settings, "_decode_special_floats", dict)  # JSON has no infinity
    return lambda: from_config(kind, settings.from_dict(decode(copy.deepcopy(config))))


def can_build(config: dict[str, Any]) -> bool:
    with suppress(CheckpointError):
        return bool(_builder(config))
    return False


def skeleton(configs: Mapping[str, Any], tensor_count: int, real_buffers: bool = False) -> Any:
    """The float model, with its parameters on the meta device. No code from the checkpoint runs."""
    data = settings_in(configs[files.CONFIG])
    build = diffusers_models.builder(data) if diffusers_models.describes(data) else _builder(data)
    check_sizes(data)
    with reraised(CheckpointError, "its config does not make a model"):
        with without_weights(tensor_count), torch.device("cpu" if real_buffers else "meta"):
            model = build().eval()
        if libraries.is_transformers_model(model):
            model.tie_weights()  # early 5.x skips that on the meta device
    if GENERATION in configs and libraries.is_transformers_model(model) and model.can_generate():
        config_class = sys.modules["transformers"].GenerationConfig
        model.generation_config = config_class.from_dict(copy.deepcopy(configs[GENERATION]))
    return model


def skeleton_for(configs: Mapping[str, Any], tensors: Mapping[str, Tensor], described_adapters: Any = None) -> Any:
    """`skeleton`, with the checkpoint's adapters and tied weights."""
    model = skeleton(configs, len(tensors))
    with torch.device("meta"):
        adapters.add(model, described_adapters)
    tie_as_stored(model, tensors)
    return model.eval()


def tie_as_stored(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Tie and untie the model's weights to match `tensors`, with which the config may disagree."""
    parameters: dict[int, nn.Parameter] = {}  # by the stored tensor
    first: dict[int, Tensor] = {}  # by the skeleton's
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (stored := tensors.get(name)) is not None:
            other = first.setdefault(id(parameter), stored)
            if other is stored or (not stored.is_meta and torch.equal(other, stored)):
                new = parameters.setdefault(id(other), parameter)
            else:
                new = parameters.setdefault(id(stored), meta_like(parameter))
                getattr(model, "all_tied_weights_keys", {}).pop(name, None)
            path, _, key = name.rpartition(".")
            model.get_submodule(path)._parameters[key] = new


def fault_in_rebuilding(model: nn.Module, configs: Mapping[str, Any], packed: shards.Packed) -> str | None:
    """Why the checkpoint would not load without `model`, if its class is one that the library has."""
    if type(model).__module__.partition(".")[0] not in ("transformers", "diffusers"):
        return None
    description = json.loads(packed.metadata[FORMAT])
    contents = shards.contents_of(description, {name: meta_like(tensor) for name, tensor in packed.tensors.items()})
    try:
        with named(Path("it")), no_warnings():
            dry_run_load(skeleton_for(configs, contents.tensors, description["adapters"]), contents)
    except CheckpointError as error:
        return str(error.__cause__)
    return None


def with_buffers(model: nn.Module, configs: Mapping[str, Any], contents: Contents) -> Contents:
    """`contents` with the buffers that `model` lacks and that its config determines."""
    buffers = transient_buffers(model)
    lacking = {
        name: buffer for name, buffer in buffers.items() if buffer.is_meta and TRANSIENT + name not in contents.tensors
    }
    if not lacking or files.CONFIG not in configs:
        return contents
    dry_run_load(model, contents)  # the config's sizes are now known to be the file's
    if (size := sum(buffer.nbytes for buffer in lacking.values())) > _MOST_TRANSIENT_BYTES:
        raise CheckpointError(f"its config asks for {size} bytes of buffers")
    computed: dict[str, Tensor] = transient_buffers(skeleton(configs, len(contents.tensors), real_buffers=True))
    device = next(iter(contents.tensors.values())).device
    added = {TRANSIENT + name: computed[name].to(device) for name in lacking if name in computed}
    return contents._replace(tensors=contents.tensors | added)


def from_config(kind: Any, config: "PreTrainedConfig", **options: Any) -> "PreTrainedModel":
    """A model with random weights. Only the auto classes have a public way to build one."""
    return _internal(kind, "from_config" if hasattr(kind, "from_config") else "_from_config")(config, **options)


def under_original_names(model: "PreTrainedModel", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers renames and merges the tensors of some models as it loads them, and servers expect the originals."""
    shallow_copy = copy.copy(model)
    shallow_copy._weight_conversions = getattr(model, "_weight_conversions", None) or None  # our own files need none
    revert = _internal(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion")
    return revert(shallow_copy, tensors)


def renamer(model: "PreTrainedModel") -> Callable[[str], str]:
    """A function from a tensor's name on disk to its name in `model`."""
    if not libraries.is_transformers_model(model):
        return str
    from transformers import conversion_mapping, core_model_loading

    steps = _internal(conversion_mapping, "get_model_conversion_mapping")(model)
    renamings = [step for step in steps if isinstance(step, _internal(core_model_loading, "WeightRenaming"))]
    rename, state = _internal(core_model_loading, "rename_source_key"), model.state_dict()

    def in_memory(name: str) -> str:
        new = rename(name, renamings, [], model.base_model_prefix, state)[0]
        return new if new in state else name

    return in_memory


def _internal(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise CheckpointError(f"this version of transformers lacks `{name}`, which tritonq needs; upgrade tritonq")
    return getattr(owner, name)
