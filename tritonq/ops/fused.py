"""A layer, or a group of layers with one input, together with what is fused around it. It passes no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq import backends
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight, concatenated
from tritonq.ops import layer

_OPTIONS = (
    f"int in_features, {layer.OPTIONS}, str? norm, float eps, float offset, str? gate, float gate_param, "
    f"float batch_eps, {layer.WINDOW}, int block"
)
_OPTION_NAMES = layer.names_in(_OPTIONS)
_WEIGHT_FIELDS = len(QuantizedWeight._fields)


def bind(spec: LayerSpec, weights: Sequence[QuantizedWeight], norms: NormWeights) -> backends.Call:
    """`call(x, residual=None)` on the back end for these weights. It gives their outputs side by side."""
    backend = backends.select(weights[0].codes.device)
    bind_one = backend.linear if spec.window is None else backend.conv
    if (joined := concatenated(weights)) is not None:
        return bind_one(spec, joined, norms)
    calls, sizes = [bind_one(spec, weight, norms) for weight in weights], [len(weight.codes) for weight in weights]

    def one_by_one(x: Tensor, residual: Tensor | None = None) -> Tensor:
        residuals = [None] * len(calls) if residual is None else residual.split(sizes, dim=-1)
        return torch.cat([call(x, part) for call, part in zip(calls, residuals, strict=True)], dim=-1)

    return one_by_one


def fused(
    x: Tensor, residual: Tensor | None, spec: LayerSpec, weights: Sequence[QuantizedWeight], norms: NormWeights
) -> Tensor:
    """What `bind` computes, as one registered op, for a call that is being traced."""
    tensors = [tensor for weight in weights for tensor in weight]
    return _fused(x, residual, tensors, list(norms), *layer.spec_arguments(spec, _OPTION_NAMES))


def _run(
    x: Tensor, residual: Tensor | None, spec: LayerSpec, weights: Sequence[QuantizedWeight], norms: NormWeights
) -> Tensor:
    return bind(spec, weights, norms)(x, residual) if x.numel() else _fake(x, residual, spec, weights, norms)


def _fake(
    x: Tensor, residual: Tensor | None, spec: LayerSpec, weights: Sequence[QuantizedWeight], norms: NormWeights
) -> Tensor:
    return layer.empty_output(x, spec, sum(weight.codes.shape[0] for weight in weights))


def _records(
    x: Tensor, residual: Tensor | None, tensors: list[Any], norms: list[Tensor | None], *options: Any
) -> tuple[Tensor, Tensor | None, LayerSpec, list[QuantizedWeight], NormWeights]:
    arguments = dict(zip(_OPTION_NAMES, options, strict=True))
    weights = [QuantizedWeight(*tensors[at : at + _WEIGHT_FIELDS]) for at in range(0, len(tensors), _WEIGHT_FIELDS)]
    return x, residual, layer.spec_from(arguments, arguments["in_features"]), weights, NormWeights(*norms)


_fused = torch.library.custom_op(
    "tritonq::fused",
    lambda *values: _run(*_records(*values)),
    mutates_args=(),
    schema=f"(Tensor x, Tensor? residual, Tensor?[] weights, Tensor?[] norms, {_OPTIONS}) -> Tensor",
)
_fused.register_fake(lambda *values: _fake(*_records(*values)))
