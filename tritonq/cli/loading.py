"""Load from transformers, with a user's mistakes as one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tritonq.errors import InputError


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Gives the transformers package, and turns its failures to load `name` into our error."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("this command needs transformers: install tritonq's `hf` extra") from error
    if name.startswith(("/", ".", "~")) and not Path(name).exists():
        raise InputError(f"cannot load {name!r}: there is no such file or folder")
    try:
        yield transformers
    except Exception as error:  # the hub, json and safetensors each have error types of their own
        raise InputError(f"cannot load {name!r}: {first_line(error)}") from error


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    with loading(name) as transformers:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()


def load_config(name: str) -> Any:
    with loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name)


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A causal language model of `config`'s sizes. On the meta device it takes no memory."""
    with loading(config.name_or_path or config.model_type) as transformers, device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def load_tokenizer(name: str) -> Any:
    with loading(name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name)


def check_length(config: Any, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    if limit is not None and prompt_tokens + new_tokens > limit:
        raise InputError(f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the model's {limit}")


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
