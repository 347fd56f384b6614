"""The feed-forward part of a transformer, as two int8 calls."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tritonq.blocks.layouts import Mlp, layout_of
from tritonq.blocks.planner import NotFusableError, Planner, unary
from tritonq.blocks.step import Step


def steps(layout: Mlp, planner: Planner, norm: nn.Module | None = None, residual: bool = False) -> tuple[Step, Step]:
    if layout.dropout is not None:
        planner.skip(layout.dropout)
    gate, activation = (layout.activation, None) if layout.is_gated else (None, layout.activation)
    up = planner.step(*layout.inputs, norm=norm, activation=activation)
    if up.sizes[0] != up.sizes[-1]:
        raise NotFusableError(layout.inputs[-1], "has another size than the gate")
    return up, planner.step(layout.down, gate=gate, residual=residual)


def plan(mlp: nn.Module, body: str, planner: Planner) -> Callable[..., Any]:
    up, down = steps(layout_of(mlp), planner)
    return unary(lambda x: down(up(x)))
