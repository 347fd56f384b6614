"""Statistics without data. A model's huge channels belong to the model and not to the text, so any tokens show them."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.observe import Group, observe
from tritonq.conversion.analysis.example import Example
from tritonq.conversion.sources import Convertible
from tritonq.core.errors import InputError, first_line
from tritonq.introspect import tokens
from tritonq.nn.sharded import is_sharded

#: Many short texts, because the hugest values are those of a text's first token.
_TEXTS = 4
_LENGTH = 16


def observe_random_tokens(model: nn.Module, sources: Mapping[str, Convertible]) -> tuple[list[Group], str]:
    """Statistics for the layers that made-up token ids reach, and why the others have none."""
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


def _observe(model: nn.Module, sources: Mapping[str, Convertible]) -> list[Group]:
    shape, generator = (_TEXTS, tokens.longest_input(model, _LENGTH)), torch.Generator().manual_seed(0)
    ids = torch.randint(tokens.vocabulary(model), shape, generator=generator, device="cpu")
    batch: Any = ids
    if tokens.is_from_transformers(model):
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        batch |= {"decoder_input_ids": ids.roll(1, dims=0)} if tokens.is_encoder_decoder(model) else {}
    # Tensor parallelism works through hooks, which the copy that runs a dummy input would lack.
    example = Example([batch], "a batch of made-up token ids", is_dummy=not any(map(is_sharded, model.modules())))
    looked_up: list[Tensor] = []

    def check(table: Any, args: tuple[Any, ...]) -> None:
        """Refuse an index out of range, which on a GPU would break CUDA for the whole process."""
        if type(table).forward is nn.Embedding.forward and args and isinstance(index := args[0], Tensor):
            if index.numel() and int(index.max()) >= table.num_embeddings:
                raise InputError(f"an embedding table has only {table.num_embeddings} rows")
        looked_up.extend(arg for arg in args[:1] if isinstance(arg, Tensor) and arg.numel() == ids.numel())

    with example.subject(model) as subject:
        copies = dict(zip(model.modules(), subject.modules(), strict=True))
        watched = {name: copy.copy(source) for name, source in sources.items() if source.module in copies}
        for source in watched.values():
            source.module = copies[source.module]
        if example.is_dummy:
            for table in subject.modules():
                if isinstance(table, nn.Embedding):
                    table.register_forward_pre_hook(check)
        groups = observe(subject, watched, example.batches, label=example.label)[0] if watched else []
    if groups and example.is_dummy and not (looked_up or tokens.is_from_transformers(model)):
        raise InputError("the model does not take token ids")
    return groups
