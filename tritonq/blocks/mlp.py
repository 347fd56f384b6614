"""The feed-forward parts of transformers. Each function returns `run(x, residual=None)`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritonq.blocks.planner import NotFusableError, Planner, unary

BODIES = ("LlamaMLP", "Phi3MLP", "GPT2MLP", "ViTMLP")


def feed_forward(
    mlp: Any, body: str, planner: Planner, norm: Any = None, residual: bool = False
) -> Callable[..., Tensor]:
    if body == "LlamaMLP":
        up = planner.step(mlp.gate_proj, mlp.up_proj, norm=norm)
        down = planner.step(mlp.down_proj, gate=mlp.act_fn, residual=residual)
        if up.sizes[0] != up.sizes[1]:
            raise NotFusableError(mlp.up_proj, "has another size than the gate")
    elif body == "Phi3MLP":
        up = planner.step(mlp.gate_up_proj, norm=norm)
        down = planner.step(mlp.down_proj, gate=mlp.activation_fn, residual=residual)
    elif body == "GPT2MLP":
        planner.skip(mlp.dropout)
        up, down = planner.step(mlp.c_fc, norm=norm, activation=mlp.act), planner.step(mlp.c_proj, residual=residual)
    else:
        up = planner.step(mlp.fc1, norm=norm, activation=mlp.activation_fn)
        down = planner.step(mlp.fc2, residual=residual)
    return lambda x, residual=None: down(up(x), residual)


def second_half(mlp: Any, norm: Any, planner: Planner, residual: bool = True) -> Callable[..., Tensor]:
    """Of a pre-norm block. A mixture of experts, and whatever else cannot be fused here, is called as it is."""
    run = planner.attempt(lambda: feed_forward(mlp, planner.inline(mlp, *BODIES), planner, norm, residual))
    if run is not None:
        return run
    return lambda x, residual=None: mlp(norm(x)) if residual is None else residual + mlp(norm(x))


def plan(mlp: Any, body: str, planner: Planner) -> Callable[..., Any]:
    return unary(feed_forward(mlp, body, planner))


PLANS = dict.fromkeys(BODIES, plan)
