"""Embedding tables, and the output heads that are tied to them."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tritonq.calibration.padding import Padding
from tritonq.calibration.source import Input
from tritonq.conversion.sources import Convertible
from tritonq.core.config import BLOCK, round_up
from tritonq.introspect import offload
from tritonq.nn.embedding import Int8Embedding
from tritonq.nn.scaling import Scaling

#: All that the `forward` of a subclass may name, if it is to do no more than scale what it looks up.
_SCALING_NAMES = {"super", "forward", "embed_scale", "scalar_embed_scale", "to", "weight", "dtype"}


class TableSource(Convertible):
    """An embedding table. Its input is not quantized, so calibration has nothing to watch."""

    module: Any

    def __init__(self, module: nn.Module, factor: float) -> None:
        super().__init__(module)
        self._factor = factor

    def weights(self) -> dict[str, Tensor]:
        return {"": self.module.weight.detach()[None]}

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding) -> Iterator[Input]:
        return iter(())

    def build(self, scalings: Mapping[str, Scaling]) -> nn.Module:
        return Int8Embedding(self.module, scalings[""], self._factor)


def table_source(table: nn.Embedding) -> TableSource | str:
    """How `table` converts, or why it does not. Its weight must be a plain one."""
    if table.max_norm is not None:
        return "`max_norm` rewrites its rows as it looks them up"
    if offload.is_offloaded(table):
        return "accelerate has offloaded it; convert first, then offload"
    if round_up(table.embedding_dim, BLOCK) >= 2 * table.embedding_dim:
        return "its rows are too short for int8 to save memory"
    if (factor := _factor_of(table)) is None:
        return f"{type(table).__name__} is a subclass of Embedding, and may compute something else"
    return TableSource(table, factor)


def _factor_of(table: nn.Embedding) -> float | None:
    """The factor by which the table scales its rows, found by a test lookup. None if it may do anything more."""
    forward = type(table).forward
    if forward is nn.Embedding.forward:
        return 1.0
    code = getattr(forward, "__code__", None)
    if code is None or not set(code.co_names) <= _SCALING_NAMES or len(inspect.signature(forward).parameters) != 2:
        return None
    if any(value is not None and value is not forward.__doc__ for value in code.co_consts):
        return None
    probe, rows = copy.copy(table), table.weight.new_tensor([[0.0], [1.0], [2.0]])
    probe._parameters, probe.padding_idx = {"weight": nn.Parameter(rows, requires_grad=False)}, None
    out = forward(probe, torch.arange(3, device=rows.device))
    return float(out[1]) if out.shape == rows.shape and torch.equal(out, rows * out[1]) else None
