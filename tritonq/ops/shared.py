"""Linear layers that read one input: one quantize, with a norm or a gate before it, and one matmul. No gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.config import MOST_SHARED, Prologue
from tritonq.ops import backend
from tritonq.ops.checks import as_rows, needs_dispatcher
from tritonq.ops.layer import Steps, Weights

_SCHEMA = (
    "(Tensor x, Tensor? up, Tensor? norm_weight, Tensor? norm_bias, str? norm, float eps, float offset, str? gate, "
    "float gate_param, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? multiplier, Tensor? input_scale, "
    "ScalarType out_dtype, bool rotate, str? activation, float activation_param, float? out_scale, int out_zero_point"
    ") -> Tensor"
)


def shared(x: Tensor, prologue: Prologue, members: Sequence[Weights], steps: Steps) -> list[Tensor]:
    """Each member's output. They quantize their input alike and have no zero points; only a lone one may activate."""
    if not needs_dispatcher(x, None):
        return _run(x, prologue, members, steps, True)
    first = members[0]
    flat = _op(
        *(x, *prologue, [own.codes for own in members], [own.scale for own in members], [own.bias for own in members]),
        *(first.multiplier, first.input_scale, steps.out_dtype, steps.rotate),
        *(steps.activation, steps.activation_param, steps.out_scale, steps.out_zero_point),
    )
    return _parts(flat, x.shape, members)


def _parts(flat: Tensor, x_shape: torch.Size, members: Sequence[Weights]) -> list[Tensor]:
    leading, widths = x_shape[:-1], [member.codes.shape[0] for member in members]
    parts = flat.split_with_sizes([math.prod(leading) * n for n in widths]) if len(members) > 1 else [flat]
    return [part.view(*leading, n) for part, n in zip(parts, widths, strict=True)]


def _run(x: Tensor, prologue: Prologue, members: Sequence[Weights], steps: Steps, in_parts: bool) -> list[Tensor]:
    """Eager decoding is bound by this function's time, so all that a replay can do for it is within `call`."""
    shape, first, up = x.shape, members[0], prologue.up
    if not x.is_contiguous() or not (up is None or up.is_contiguous()):  # a copy, if it takes one, cannot be replayed
        x, up = as_rows(x), None if up is None else as_rows(up)

    def call(ops: backend.Backend) -> list[Tensor]:
        before = prologue if up is None else prologue._replace(up=as_rows(up))
        flat = _outputs(ops, as_rows(x), before, members, steps).view(-1)
        return _parts(flat, shape, members) if in_parts else [flat]

    inputs = [x, up, prologue.weight, prologue.bias, first.multiplier, first.input_scale]
    for member in members:
        inputs += member.codes, member.scale, member.bias
    return backend.select(x.device).run((shape, in_parts, steps, prologue[3:]), inputs, call)


def _outputs(ops: backend.Backend, x: Tensor, prologue: Prologue, members: Sequence[Weights], steps: Steps) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(0, dtype=steps.out_dtype)
    quantizer = members[0].quantizer(members[0].codes.shape[1], steps.rotate)._replace(prologue=prologue)
    codes, scale = ops.quantize(x, quantizer)
    weights, epilogues = [each.codes for each in members], [steps.epilogue(each, scale, None) for each in members]
    outs = [
        ops.shared(codes, weights[start : start + MOST_SHARED], epilogues[start : start + MOST_SHARED])
        if len(members) - start > 1
        else ops.matmul(codes, weights[start], epilogues[start])
        for start in range(0, len(members), MOST_SHARED)
    ]
    return outs[0] if len(outs) == 1 else torch.cat([out.flatten() for out in outs])


def _grouped(*args: Any) -> tuple[Prologue, list[Weights], Steps]:
    """The registered op's arguments after x."""
    count = len(Prologue._fields)
    codes, scales, biases, multiplier, input_scale, out_dtype, rotate, *ending = args[count:]
    members = [Weights(*own, multiplier, input_scale) for own in zip(codes, scales, biases, strict=True)]
    return Prologue(*args[:count]), members, Steps(out_dtype, rotate, None, 0, *ending)


_op = torch.library.custom_op(
    "tritonq::shared", lambda x, *args: _run(x, *_grouped(*args), False)[0], mutates_args=(), schema=_SCHEMA
)


@_op.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    _, members, steps = _grouped(*args)
    return x.new_empty(x.numel() // x.shape[-1] * sum(own.codes.shape[0] for own in members), dtype=steps.out_dtype)
