"""Load from transformers, with a user's mistakes as one-line errors.

`**source` is `revision` and `trust_remote_code`, as `from_pretrained` takes them.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from tritonq.checkpoint import companions, diffusers_models, transformers_models
from tritonq.checkpoint.building import check_sizes
from tritonq.checkpoint.io import cast, load_checkpoint
from tritonq.core.errors import InputError, first_line
from tritonq.introspect import heads

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


@contextmanager
def loading(name: str, part: str = "") -> Iterator[ModuleType]:
    """Yield the transformers package, and turn its failures to load `name` into an `InputError`."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("this command needs transformers: install tritonq's `hf` extra") from error
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise InputError(f"cannot load {name!r}: there is no such file or folder")
    try:
        yield transformers
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"cannot load {part}{name!r}: one of its JSON files is nested too deeply") from error
    except Exception as error:  # the hub, json and safetensors each have error types of their own
        has_remote_code = "trust_remote_code=True" in str(error)
        cause = "it comes with code of its own; read that, then pass --trust-remote-code" if has_remote_code else None
        raise InputError(f"cannot load {part}{name!r}: {cause or first_line(error)}") from error


def load_config(name: str, **source: Any) -> "PreTrainedConfig":
    with loading(name) as transformers:
        settings = transformers.PreTrainedConfig.get_config_dict(name, revision=source.get("revision"))[0]
        if diffusers_models.describes(settings) or Path(name, diffusers_models.PIPELINE).exists():
            raise InputError(f"{name} is from diffusers, and only `convert` and `report` take such a model")
        check_sizes(settings)
        return transformers.AutoConfig.from_pretrained(name, **source)


def is_quantized(config: "PreTrainedConfig") -> bool:
    """Whether the checkpoint is quantized. FP8 does not count, as it is unpacked into a float model."""
    return transformers_models.quantization_of(vars(config)) is not None and not is_fp8(config)


def is_fp8(config: "PreTrainedConfig") -> bool:
    quantization = transformers_models.quantization_of(vars(config))
    return isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"


def load_float(kind: Any, name: str, config: "PreTrainedConfig", **options: Any) -> "PreTrainedModel":
    """`kind.from_pretrained`, but missing weights and ignored scales are errors instead of warnings."""
    with loading(name) as transformers:
        if is_fp8(config):
            options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
        model, outcome = kind.from_pretrained(name, output_loading_info=True, **options)
        heads.check_no_scales(outcome["unexpected_keys"])
    if missing := sorted(key for key in outcome["missing_keys"] if "pooler" not in key):  # embedders leave it out
        raise InputError(f"cannot load {name!r}: its files lack {len(missing)} of its tensors, such as {missing[0]}")
    return model


def float_config(name: str, **source: Any) -> "PreTrainedConfig":
    if is_quantized(config := load_config(name, **source)):
        raise InputError(f"{name} is converted already; name the float model, to have something to compare with")
    return config


def is_causal(config: "PreTrainedConfig") -> bool:
    with loading(config.name_or_path) as transformers:
        is_built_in = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        return is_built_in or "AutoModelForCausalLM" in _remote_classes(config)


def _remote_classes(config: "PreTrainedConfig") -> dict[str, str]:
    """The classes that a model's repository defines, as "file.Class", by the auto class that each stands in for."""
    return getattr(config, "auto_map", None) or {}


def check_causal(config: "PreTrainedConfig") -> None:
    if not is_causal(config):
        raise InputError(
            f"{config.name_or_path} is a {config.model_type} model, and this command takes a causal language model; "
            "`convert` and `tune` take any kind"
        )


def model_class(config: "PreTrainedConfig", **source: Any) -> "type[PreTrainedModel]":
    """The class that the checkpoint was saved from. A sentence embedder's config may name a head that it lacks."""
    with loading(name := config.name_or_path) as transformers:
        if (remote := _remote_class(config, **source)) is not None:
            return remote
        if name and not Path(name).is_file() and companions.is_embedder(name, source.get("revision")):
            return transformers.MODEL_MAPPING[type(config)]
        usual = "AutoModelForCausalLM" if is_causal(config) else "AutoModel"
        return getattr(transformers, (config.architectures or [usual])[0])


def _remote_class(
    config: "PreTrainedConfig", revision: str | None = None, trust_remote_code: bool = False
) -> "type[PreTrainedModel] | None":
    """The model's class, if its repository defines it and the user lets that code run."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if not trust_remote_code:
        return None
    for auto_class, reference in _remote_classes(config).items():
        if auto_class.startswith("AutoModel") and reference.rpartition(".")[2] in (config.architectures or ()):
            return get_class_from_dynamic_module(reference, config.name_or_path, revision=revision)
    return None


def load_model(name: str, device: torch.device, dtype: torch.dtype | str, **source: Any) -> "PreTrainedModel":
    """A causal language model, float or int8."""
    check_causal(config := load_config(name, **source))
    if is_quantized(config):
        if not (model := load_int8(name, config, dtype, **source)).can_generate():
            raise InputError(f"{name} holds a {type(model).__name__}, which has no head to generate text with")
        return model.to(device)
    with loading(name) as transformers:
        return load_float(transformers.AutoModelForCausalLM, name, config, dtype=dtype, **source).to(device).eval()


def load_int8(name: str, config: "PreTrainedConfig", dtype: Any, **source: Any) -> "PreTrainedModel":
    """Load with `tritonq.load`, so that another tool's checkpoint runs on our kernels too."""
    with loading(name):
        is_remote = _remote_class(config, **source) is not None
    skeleton = random_model(config, torch.device("meta"), config.dtype, **source) if is_remote else None
    model = load_checkpoint(name, skeleton, revision=source.get("revision"))
    if dtype not in ("auto", model.dtype):
        cast(model, dtype)
    return model


def random_model(
    config: "PreTrainedConfig", device: torch.device, dtype: torch.dtype, **source: Any
) -> "PreTrainedModel":
    """A model with random weights: the causal one if there is one, else of `model_class`.

    On the meta device it takes no memory.
    """
    with loading(config.name_or_path or config.model_type) as transformers, device:
        is_usual = is_causal(config) and _remote_class(config, **source) is None
        kind = transformers.AutoModelForCausalLM if is_usual else model_class(config, **source)
        return transformers_models.from_config(kind, copy.deepcopy(config), dtype=dtype).eval()


def load_tokenizer(name: str, **source: Any) -> "PreTrainedTokenizerBase":
    with loading(name, "the tokenizer of ") as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, **source)


def check_length(config: "PreTrainedConfig", prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    if limit is not None and prompt_tokens + new_tokens > limit:
        raise InputError(f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the model's {limit}")
