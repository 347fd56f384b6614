"""The halves of a decoder block, as records that a back end can run in one call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritonq.core.attention import Attention, normalized
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.errors import InputError
from tritonq.core.spec import LayerSpec, Norm, NormWeights
from tritonq.core.weight import QuantizedWeight


class Projection(NamedTuple):
    """A linear layer, or one projection of all experts, with what is fused around it."""

    spec: LayerSpec
    weight: QuantizedWeight
    norms: NormWeights

    @property
    def inputs(self) -> int:
        return self.spec.in_features * (2 if self.spec.gate else 1)

    @property
    def outputs(self) -> int:
        return self.weight.codes.shape[-2]


class Router(NamedTuple):
    """How a mixture of experts routes each token, and its gating and shared expert."""

    weight: Tensor  # floats [experts, features]
    top_k: int
    bias: Tensor | None = None
    is_sigmoid: bool = False  # the experts' weights are the sigmoid of their scores, and not the softmax
    normalizes: bool = True  # the weights of the chosen ones add up to 1
    scale: float = 1.0  # on the weights, after that
    choice_bias: Tensor | None = None  # added to the weights for the choice alone
    groups: int = 1
    top_groups: int = 1  # experts are chosen from this many groups, which are ranked by their two best scores
    weighs_input: bool = False  # an expert's weight goes on its input, and not on its output
    # If it is not 0, channels alternate between gate and up, both are clamped, and the second projection reads
    # `gate * sigmoid(gate_slope * gate) * (up + 1)`.
    gate_limit: float = 0.0
    gate_slope: float = 0.0
    shared: tuple[Projection, ...] = ()  # the two projections of the shared expert, which every token goes through
    shared_gate: Tensor | None = None  # floats [1, features]: the sigmoid of its score weighs that expert


class Half(NamedTuple):
    """`x + scale * after(second(first(x)))`, with an attention between the two projections, or with experts.

    A dense half has the norm before it in `first`. Without projections, it is `before(x)` alone.
    """

    first: Projection | None = None
    second: Projection | None = None
    attention: Attention | None = None
    router: Router | None = None
    before: Norm | None = None
    after: Norm | None = None
    scale: float = 1.0

    @property
    def projections(self) -> list[Projection]:
        candidates = (self.first, self.second, *(() if self.router is None else self.router.shared))
        return [projection for projection in candidates if projection is not None]

    @property
    def adds_in_epilogue(self) -> bool:
        """Whether nothing comes between the second projection and the residual."""
        return self.after is None and self.scale == 1

    def fits(self, features: int) -> bool:
        """Whether the sizes of its parts match, from an input of `features` values to an output of the same size."""
        first, second, attention, router = self.first, self.second, self.attention, self.router
        if any(norm is not None and norm.width != features for norm in (self.before, self.after)):
            return False
        if first is None or second is None:
            return not self.projections and attention is None
        if router is not None:
            return attention is None and _mixture_fits(router, first, second, features)
        if attention is None:
            return _sizes_match(first, second, features, second.inputs)
        is_valid = attention.is_sound() and second.inputs == attention.heads * attention.size and not second.spec.gate
        return is_valid and _sizes_match(first, second, features, attention.inputs)


def check_stack(halves: Sequence[Half], features: int, dtype: torch.dtype) -> None:
    """Raise unless each half takes and gives `features` floats of `dtype`."""
    specs = [projection.spec for half in halves for projection in half.projections]
    is_float = dtype in FLOAT_DTYPES and all(spec.out_dtype == dtype and spec.x_scale is None for spec in specs)
    if not (halves and is_float and all(half.fits(features) for half in halves)):
        raise InputError("the sizes or dtypes of a decoder block's layers do not fit each other")


def add_norm(x: Tensor, norm: Norm | None, scale: float, residual: Tensor | None) -> Tensor:
    """`residual + scale * norm(x)`, computed in fp32."""
    y = normalized(x.float(), norm) * scale
    return (y if residual is None else y + residual).to(x.dtype)


def _sizes_match(first: Projection, second: Projection, features: int, middle: int) -> bool:
    return (first.inputs, first.outputs, second.outputs) == (features, middle, features)


def _mixture_fits(router: Router, first: Projection, second: Projection, features: int) -> bool:
    experts, shared = len(first.weight.codes), router.shared
    return (
        _sizes_match(first, second, features, second.inputs * (2 if router.gate_limit else 1))
        and (not shared or _sizes_match(shared[0], shared[1], features, shared[1].inputs))
        and router.weight.shape == (len(second.weight.codes), features) == (experts, features)
        and 0 < router.top_groups <= router.groups
        and experts % router.groups == 0
        and (router.top_groups == router.groups or experts >= 2 * router.groups)
        and 0 < router.top_k <= experts // router.groups * router.top_groups
    )
