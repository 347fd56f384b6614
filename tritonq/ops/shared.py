"""Linear layers that read one input: one quantize, with a norm or a gate before it, and one matmul. No gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonq.config import MOST_SHARED, Prologue
from tritonq.ops import backend
from tritonq.ops.checks import needs_dispatcher
from tritonq.ops.layer import Steps, Weights

_SCHEMA = (
    "(Tensor x, Tensor? up, Tensor? norm_weight, Tensor? norm_bias, str? norm, float eps, float offset, str? gate, "
    "float gate_param, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? multiplier, Tensor? input_scale, "
    "ScalarType out_dtype, bool rotate, str? activation, float activation_param, float? out_scale, int out_zero_point"
    ") -> Tensor"
)


def shared(x: Tensor, prologue: Prologue, members: Sequence[Weights], steps: Steps) -> list[Tensor]:
    """Each member's output. They quantize their input alike and have no zero points; only a lone one may activate."""
    if needs_dispatcher(x, None):
        codes, scales, biases = ([member[i] for member in members] for i in range(3))
        flat = _op(x, *prologue, codes, scales, biases, *members[0][3:5], *steps[:2], *steps[4:])
    else:
        flat = _run(x, prologue, members, steps)
    leading, rows = x.shape[:-1], x.numel() // x.shape[-1]
    if len(members) == 1:
        return [flat.view(*leading, members[0].codes.shape[0])]
    widths = [member.codes.shape[0] for member in members]
    parts = flat.split_with_sizes([rows * n for n in widths])
    return [part.view(*leading, n) for part, n in zip(parts, widths, strict=True)]


def _run(x: Tensor, prologue: Prologue, members: Sequence[Weights], steps: Steps) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(0, dtype=steps.out_dtype)
    first, rows = members[0], x.reshape(-1, x.shape[-1])
    if prologue.up is not None:
        prologue = prologue._replace(up=prologue.up.reshape(rows.shape))

    def call(ops: backend.Backend) -> Tensor:
        quantizer = first.quantizer(first.codes.shape[1], steps.rotate)._replace(prologue=prologue)
        codes, scale = ops.quantize(rows, quantizer)
        weights, epilogues = [each.codes for each in members], [steps.epilogue(each, scale, None) for each in members]
        outs = [
            ops.shared(codes, weights[start : start + MOST_SHARED], epilogues[start : start + MOST_SHARED])
            if len(members) - start > 1
            else ops.matmul(codes, weights[start], epilogues[start])
            for start in range(0, len(members), MOST_SHARED)
        ]
        return outs[0] if len(outs) == 1 else torch.cat([out.flatten() for out in outs])

    inputs = [rows, *prologue[:3], *first[3:5]]
    for member in members:
        inputs += member[:3]
    return backend.select(x.device).run((steps, prologue[3:]), inputs, call)


def _flat(x: Tensor, *args: Any) -> Tensor:
    (codes, scales, biases, multiplier, input_scale), steps = args[8:13], Steps(*args[13:15], None, 0, *args[15:])  # type: ignore[call-arg]
    members = [Weights(*own, multiplier, input_scale) for own in zip(codes, scales, biases, strict=True)]
    return _run(x, Prologue(*args[:8]), members, steps).view(-1)


_op = torch.library.custom_op("tritonq::shared", _flat, mutates_args=(), schema=_SCHEMA)


@_op.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.numel() // x.shape[-1] * sum(codes.shape[0] for codes in args[8]), dtype=args[13])
