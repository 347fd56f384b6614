"""Made-up inputs, on which `convert` watches a model when it has no data."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.observe import Group, observe
from tritonq.calibration.source import Source
from tritonq.calibration.trial import Example, trial_of
from tritonq.core.errors import InputError, first_line
from tritonq.introspect import tokens
from tritonq.nn.sharded import is_sharded

#: Many short texts, because the hugest values are those of a text's first token.
_TEXTS = 4
_LENGTH = 16


def dummy_inputs(model: nn.Module) -> Example | None:
    config, name = getattr(model, "config", None), getattr(model, "main_input_name", None)
    if config is None:
        return None
    ids, dtype = torch.arange(4, device="cpu")[None], getattr(model, "dtype", torch.float32)

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)

    def image() -> dict[str, Tensor]:
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size,) * 2
        return {"pixel_values": noise(getattr(vision, "num_channels", 3), *sides)}

    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch: dict[str, Any]
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):  # two towers, as in CLIP
        batch = text | image()
    elif name == "input_ids":
        batch = text
    elif name == "pixel_values":
        batch = image()
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        batch = {name: noise(config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "input_values":
        batch = {name: noise(4000)}
    else:
        return None
    decoder = {"decoder_input_ids": ids} if getattr(config, "is_encoder_decoder", False) else {}
    return Example([batch | decoder], "a made-up input", is_dummy=True)


def observe_random_tokens(model: nn.Module, sources: Mapping[str, Source]) -> tuple[list[Group], str]:
    """Statistics for the layers that made-up token ids reach, and why the others have none.

    A model's huge channels belong to the model and not to the text, so any tokens show them.
    """
    groups, reason = [], ""
    for reader in filter(_needs_only_ids, tokens.text_models(model)):
        try:
            groups += _observe(reader, sources)
            reason = reason or "not smoothed: made-up token ids do not reach it"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it wants other inputs, or cannot be copied
            reason = f"not smoothed: {first_line(error):.160}"
    return groups, reason


def _needs_only_ids(model: nn.Module) -> bool:
    arguments = inspect.signature(model.forward).parameters.values()
    required = [arg for arg in arguments if arg.default is arg.empty and arg.kind is arg.POSITIONAL_OR_KEYWORD]
    return tokens.is_from_transformers(model) or len(required) == 1


def _observe(model: nn.Module, sources: Mapping[str, Source]) -> list[Group]:
    shape, generator = (_TEXTS, tokens.longest_input(model, _LENGTH)), torch.Generator().manual_seed(0)
    ids = torch.randint(tokens.vocabulary(model), shape, generator=generator, device="cpu")
    batch: Any = ids
    if tokens.is_from_transformers(model):
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        batch |= {"decoder_input_ids": ids.roll(1, dims=0)} if tokens.is_encoder_decoder(model) else {}
    # Tensor parallelism works through hooks, which the copy that runs a dummy input would lack.
    on_copy = not any(map(is_sharded, model.modules()))
    looked_up: list[Tensor] = []

    def check(table: nn.Embedding, args: tuple[Any, ...], kwargs: object) -> None:
        """Refuse an index out of range, which on a GPU would break CUDA for the whole process."""
        if type(table).forward is nn.Embedding.forward and args and isinstance(index := args[0], Tensor):
            if index.numel() and int(index.max()) >= table.num_embeddings:
                raise InputError(f"an embedding table has only {table.num_embeddings} rows")
        looked_up.extend(arg for arg in args[:1] if isinstance(arg, Tensor) and arg.numel() == ids.numel())

    if {source.module for source in sources.values()}.isdisjoint(model.modules()):
        return []
    with trial_of(model, on_copy) as trial:
        for table in model.modules():
            if on_copy and isinstance(table, nn.Embedding):
                trial.before(table, check, table)
        groups = observe(trial, sources, [batch], "a batch of made-up token ids")[0]
    if groups and on_copy and not (looked_up or tokens.is_from_transformers(model)):
        raise InputError("the model does not take token ids")
    return groups
