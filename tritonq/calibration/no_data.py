"""Statistics without data, from the made-up inputs of `dummy`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritonq.calibration.dummy import TOKEN_IDS, examples_for
from tritonq.calibration.observe import Group, observe
from tritonq.calibration.source import Source
from tritonq.calibration.trial import Example, trial_of
from tritonq.core.errors import InputError, first_line
from tritonq.introspect import tokens

#: Noise gives a linear layer thousands of rows, which count as this many. Trusting them all cost ViT a decibel, while
#: convolutions gained by it.
_ROWS_OF_NOISE = 32


class Run(NamedTuple):
    """A part of a model, one batch of its inputs, and what its layers read."""

    part: nn.Module
    example: Example
    groups: list[Group]


def observe_without_data(model: nn.Module, sources: Mapping[str, Source], given: Any) -> tuple[list[Run], str]:
    """The runs that worked, and why a layer that is in none has no statistics. `given` is `example_inputs`."""
    runs, failure, miss = [], "", ""
    pending = {name: source for name, source in sources.items() if not isinstance(source.module, nn.Embedding)}
    for part, example in examples_for(model, given):
        if {source.module for source in pending.values()}.isdisjoint(part.modules()):
            continue
        try:
            runs.append(Run(part, example._replace(batches=example.batches[:1]), _observe(part, pending, example)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it wants other inputs, or cannot be copied
            failure = f"not smoothed: {first_line(error):.160}"
        else:
            reached = {site.layer for group in runs[-1].groups for site in group.sites}
            pending = {name: source for name, source in pending.items() if name not in reached}
            miss = f"not smoothed: {example.label} do not reach it"
    return runs, failure or miss


def _observe(model: nn.Module, sources: Mapping[str, Source], example: Example) -> list[Group]:
    looked_up: list[int] = []

    def check(table: nn.Embedding, args: tuple[Any, ...], kwargs: object) -> None:
        """Refuse an index out of range, which on a GPU would break CUDA for the whole process."""
        if args and isinstance(index := args[0], Tensor):
            looked_up.append(index.numel())
            is_plain = type(table).forward is nn.Embedding.forward
            if is_plain and index.numel() and int(index.max()) >= table.num_embeddings:
                raise InputError(f"an embedding table has only {table.num_embeddings} rows")

    with trial_of(model, example.is_dummy) as trial:
        for table in model.modules():
            if example.is_dummy and isinstance(table, nn.Embedding):
                trial.before(table, check, table)
        groups = observe(trial, sources, example.batches, f"a batch of {example.label}")[0]
    for group in groups:
        if example.label != TOKEN_IDS and not isinstance(sources[group.sites[0].layer].module, nn.Conv1d | nn.Conv2d):
            group.channels.most_rows = _ROWS_OF_NOISE
    is_guess = example.is_dummy and example.label == TOKEN_IDS and not tokens.is_from_transformers(model)
    if is_guess and example.batches[0].numel() not in looked_up:
        raise InputError("the model does not take token ids")
    return groups
