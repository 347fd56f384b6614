"""Which part of a model takes token ids, how many, and from which tokenizer."""

import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from tritonq.core.errors import InputError, reraised
from tritonq.introspect import origin


def is_from_transformers(model: object) -> bool:
    """PEFT's and torch.compile's wrappers count, since they pass attributes and calls on."""
    return hasattr(model, "config") and hasattr(model, "main_input_name")


def is_encoder_decoder(model: Any) -> bool:
    """An encoder on its own may have the config of its whole model."""
    return is_from_transformers(model) and getattr(model.config, "is_encoder_decoder", False)


def text_models(model: nn.Module) -> list[Any]:
    """The outermost transformers models within `model` that take token ids.

    A model with none from transformers is taken to be one itself if it has an embedding table.
    """
    if roots := list(_outermost(model)):
        parts = (getattr(root, "text_model", root) if hasattr(root, "get_text_features") else root for root in roots)
        with_ids = (part for part in parts if getattr(part, "main_input_name", "input_ids") == "input_ids")
        return [part for part in with_ids if vocabulary(part)]
    return [model] if vocabulary(model) else []


def _outermost(model: nn.Module) -> Iterator[nn.Module]:
    if is_from_transformers(model):
        yield model
    else:
        for child in model.children():
            yield from _outermost(child)


def vocabulary(model: Any) -> int:
    """The rows of its input embedding, or else of its largest table. 0 if it has no table."""
    try:
        return int(model.get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return max((module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)), default=0)


def longest_input(model: Any, most: int) -> int:
    config = model.config.get_text_config() if is_from_transformers(model) else None
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 1:
        return most
    return min(most, positions)


def is_blank(tokenizer: Any) -> bool:
    """Where the vocabulary's file is missing, transformers makes a tokenizer of the special tokens alone."""
    return hasattr(tokenizer, "added_tokens_decoder") and len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1


def find_tokenizer(model: nn.Module, given: Any) -> Any:
    """`given` is a tokenizer, a processor, the name of one, or None for the one that belongs to the model."""
    given = getattr(model, "tokenizer", None) if given is None else given
    if given is None:
        with reraised(InputError, "cannot load the model's tokenizer; pass `tokenizer`"):
            known = next(filter(None, map(origin.origin_of, _outermost(model))), None)
            given = known and origin.tokenizer_folder(known)
    if given is None:
        raise InputError(f"this {type(model).__name__} names no tokenizer; to calibrate on text, pass `tokenizer`")
    if not isinstance(given, str | os.PathLike):
        return getattr(given, "tokenizer", given)
    with reraised(InputError, f"cannot load the tokenizer of {given}; pass `tokenizer`"):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(given, trust_remote_code=False)
    if is_blank(tokenizer):
        raise InputError(f"{given} has no tokenizer's files; pass `tokenizer`")
    return tokenizer
