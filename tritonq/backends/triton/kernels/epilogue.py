"""The one epilogue of every int8 product.

    acc -= x_zero_point * weight_sum + x_sum * weight_zero_point    in int32
    y = batch_norm(acc * x_scale * weight_scale + bias)             in fp32
    y = activation(gain * y + residual)
    out = y cast to a float dtype, or quantized to int8

A pointer that is None removes its step at compile time.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton.kernels.rounding import load_zero_point, saturate_to_int8
from tritonq.core.config import Epilogue, cdiv


class Pointers(NamedTuple):
    """The output and the tensors of an `Epilogue`, as one kernel argument; then the numbers given in place of some."""

    out: tl.tensor
    x_scale: tl.tensor
    weight_scale: tl.tensor
    bias: tl.tensor
    x_zero_point: tl.tensor
    weight_sum: tl.tensor
    weight_zero_point: tl.tensor
    x_sum: tl.tensor
    out_scale: tl.tensor
    out_zero_point: tl.tensor
    residual: tl.tensor
    gain: tl.tensor
    batch_mean: tl.tensor
    batch_variance: tl.tensor
    batch_weight: tl.tensor
    batch_bias: tl.tensor
    batch_eps: float | None
    x_step: float | None
    x_zero: float | None  # floats, as Triton would compile anew for an integer that is 1 or a multiple of 16
    out_inverse: float | None
    out_zero: float | None
    gain_rows: float | None  # the rows that share a row of the gain, unless all do


def group_rows(vectors: Tensor | None, rows: int) -> float | None:
    """How many of the `rows` share each row of `vectors`. None if there is just one."""
    groups = 1 if vectors is None else vectors.shape[:-1].numel()
    return None if groups == 1 else float(cdiv(rows, groups))


def arguments(out: Tensor, epilogue: Epilogue) -> tuple[Pointers, str | None, float]:
    """The values of a kernel's `ptrs`, `ACTIVATION` and `PARAM`."""
    fields = epilogue._asdict() | {"out": out}
    if epilogue.batch_norm is not None:
        fields |= {f"batch_{name}": value for name, value in epilogue.batch_norm._asdict().items()}
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    numbers = {name: float(value) for name, value in fields.items() if isinstance(value, int | float)}
    ptrs = Pointers._make(map(tensors.get, Pointers._fields))._replace(
        batch_eps=numbers.get("batch_eps"),
        x_step=numbers.get("x_scale"),
        x_zero=numbers.get("x_zero_point"),
        out_inverse=1 / numbers["out_scale"] if "out_scale" in numbers else None,
        out_zero=numbers.get("out_zero_point"),
        gain_rows=group_rows(epilogue.gain, len(out)),
    )
    return ptrs, epilogue.activation, epilogue.activation_param


@triton.jit
def _sigmoid(y: tl.tensor) -> tl.tensor:
    """`exp2` and `rsqrt` are one instruction each. `exp` and a division would take several, to widen their ranges."""
    root = tl.rsqrt(1.0 + tl.exp2(y * -1.4426950408889634))
    return root * root


@triton.jit
def _expm1(y: tl.tensor) -> tl.tensor:
    """exp(y) - 1, by its series near zero, where the difference would cancel."""
    series = y * (1.0 + y * (0.5 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120)))))
    return tl.where(tl.abs(y) < 0.125, series, tl.exp(y) - 1.0)


@triton.jit
def _clamp(y: tl.tensor, high: tl.constexpr) -> tl.tensor:
    """Into [0, high]; NaN stays."""
    return tl.where(y < 0.0, 0.0, tl.where(y > high, high, y))


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr, PARAM: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        y = tl.where(y < 0.0, 0.0, y)
    elif ACTIVATION == "relu6":
        y = _clamp(y, 6.0)
    elif ACTIVATION == "leaky_relu":
        y = tl.where(y < 0.0, y * PARAM, y)
    elif ACTIVATION == "tanh":
        decay = _expm1(-2.0 * tl.abs(y))
        y = tl.where(y < 0.0, decay, -decay) / (decay + 2.0)
    elif ACTIVATION == "sigmoid":
        y = _sigmoid(y)
    elif ACTIVATION == "hardswish":
        y = y * _clamp(y + 3.0, 6.0) * (1 / 6)
    elif ACTIVATION == "elu":
        y = tl.where(y < 0.0, PARAM * _expm1(y), y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        y = y * _sigmoid(1.5957691216057308 * y * (1.0 + 0.044715 * y * y))
    elif ACTIVATION == "silu":
        y = y * _sigmoid(y)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return y


class Rows(NamedTuple):
    """Where the rows of a tile belong. Each field has a value for each row."""

    out: tl.tensor  # the int64 offset of the row's first element in the output
    x: tl.tensor  # its index into x_scale and x_zero_point
    number: tl.tensor  # its index into x_sum
    valid: tl.tensor


@triton.jit
def packed_rows(
    start_m: tl.tensor, M: tl.tensor, N: tl.constexpr, BLOCK_M: tl.constexpr, offset: tl.tensor = 0
) -> Rows:
    """The rows from start_m on, of a contiguous output [M, N] with a scale for each."""
    offs_m = start_m + tl.arange(0, BLOCK_M)
    return Rows(offset + offs_m.to(tl.int64) * N, offs_m, offs_m, offs_m < M)


@triton.jit
def finish(
    acc: tl.tensor,
    rows: Rows,
    channels: tl.tensor,
    in_n: tl.tensor,
    offsets: tl.tensor,
    N: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
) -> tl.tensor:
    in_m = rows.valid
    if ptrs.weight_sum is not None:
        if ptrs.x_zero is None:
            zero = tl.load(ptrs.x_zero_point + rows.x, in_m)[:, None]
        else:
            zero = tl.cast(ptrs.x_zero, tl.int32)
        acc -= tl.load(ptrs.weight_sum + channels, in_n)[None, :] * zero
    if ptrs.x_sum is not None:
        x_sum = tl.load(ptrs.x_sum + rows.number, in_m)
        acc -= x_sum[:, None] * tl.load(ptrs.weight_zero_point + channels, in_n)[None, :]
    y = acc.to(tl.float32)
    if ptrs.bias is not None and ptrs.bias.dtype.element_ty == tl.int32:
        y += tl.load(ptrs.bias + channels, in_n).to(tl.float32)[None, :]
    y *= ptrs.x_step if ptrs.x_scale is None else tl.load(ptrs.x_scale + rows.x, in_m)[:, None]
    y *= tl.load(ptrs.weight_scale + channels, in_n)[None, :]
    if ptrs.bias is not None and ptrs.bias.dtype.element_ty != tl.int32:
        y += tl.load(ptrs.bias + channels, in_n).to(tl.float32)[None, :]
    if ptrs.batch_variance is not None:
        gain = tl.rsqrt(tl.load(ptrs.batch_variance + channels, in_n, other=1.0).to(tl.float32) + ptrs.batch_eps)
        if ptrs.batch_weight is not None:
            gain *= tl.load(ptrs.batch_weight + channels, in_n).to(tl.float32)
        shift = -tl.load(ptrs.batch_mean + channels, in_n).to(tl.float32) * gain
        if ptrs.batch_bias is not None:
            shift += tl.load(ptrs.batch_bias + channels, in_n).to(tl.float32)
        y = y * gain[None, :] + shift[None, :]
    if ptrs.gain_rows is not None:
        groups = (rows.number // tl.cast(ptrs.gain_rows, tl.int32)).to(tl.int64)
        y *= tl.load(ptrs.gain + groups[:, None] * N + channels[None, :], in_m[:, None] & in_n[None, :]).to(tl.float32)
    elif ptrs.gain is not None:
        y *= tl.load(ptrs.gain + channels, in_n).to(tl.float32)[None, :]
    if ptrs.residual is not None:
        y += tl.load(ptrs.residual + rows.out[:, None] + offsets[None, :], in_m[:, None] & in_n[None, :]).to(tl.float32)
    y = activate(y, ACTIVATION, PARAM)

    if ptrs.out_scale is not None:
        out = saturate_to_int8(y * tl.div_rn(1.0, tl.load(ptrs.out_scale)), load_zero_point(ptrs.out_zero_point))
    elif ptrs.out_inverse is not None:
        out = saturate_to_int8(y * ptrs.out_inverse, tl.cast(ptrs.out_zero, tl.int32))
    else:
        out = y.to(ptrs.out.dtype.element_ty)
    return out


@triton.jit
def store_tile(
    acc: tl.tensor,
    rows: Rows,
    start_n: tl.tensor,
    first_channel: tl.tensor,
    N: tl.tensor,
    EVEN: tl.constexpr,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    stride_n: tl.tensor = None,
) -> None:
    """Finish the int32 tile `acc`, and write it to the columns from start_n on, of N. EVEN: no tile reaches past N.

    The weight scales, sums, zero points and biases of those N columns start at `first_channel`. Columns are adjacent in
    the output, unless `stride_n` is given; then rows should be. A wide tile goes half by half, so that the values
    loaded for each column fit in registers.
    """
    WIDEST: tl.constexpr = 64 if ptrs.weight_sum is None and ptrs.x_sum is None and stride_n is None else 32
    if acc.shape[0] < 64 or acc.shape[1] <= WIDEST:
        offs_n = start_n + tl.arange(0, acc.shape[1])
        in_n = (offs_n < N) | EVEN
        offsets = offs_n if stride_n is None else offs_n.to(tl.int64) * stride_n
        out = finish(acc, rows, first_channel + offs_n, in_n, offsets, N, ptrs, ACTIVATION, PARAM)
        if stride_n is None:
            tl.store(ptrs.out + rows.out[:, None] + offs_n[None, :], out, rows.valid[:, None] & in_n[None, :])
        else:  # threads follow the last dimension
            out_ptrs = ptrs.out + offsets[:, None] + rows.out[None, :]
            tl.store(out_ptrs, tl.trans(out), in_n[:, None] & rows.valid[None, :])
    else:
        HALF: tl.constexpr = acc.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(acc, (acc.shape[0], 2, HALF)), (0, 2, 1)))
        store_tile(left, rows, start_n, first_channel, N, EVEN, ptrs, ACTIVATION, PARAM, stride_n)
        store_tile(right, rows, start_n + HALF, first_channel, N, EVEN, ptrs, ACTIVATION, PARAM, stride_n)
