"""Whole layers on the CPU kernels, each in one native call."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonq.backends import stepwise
from tritonq.backends.cpu.jobs import FLOAT32, FLOATS_OR_CODES, INT8, INT32, Job, mismatch_error, out_of_memory
from tritonq.backends.cpu.library import DTYPES, FUNCTIONS
from tritonq.backends.protocol import Call
from tritonq.core import reference
from tritonq.core.config import FLOAT_DTYPES
from tritonq.core.errors import InputError
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight

#: From this many rows on, a product goes to oneDNN on a CPU with AMX.
MANY_ROWS = 32


def linear(
    library: ctypes.CDLL,
    product: Callable[[Tensor, Tensor], Tensor] | None,
    spec: LayerSpec,
    weight: QuantizedWeight,
    norms: NormWeights,
) -> Call:
    """`product` multiplies many rows faster than our tiles do, if there is such a function."""
    job = layer_job(spec, weight, norms, codes_dims=2)
    n, width = weight.codes.shape
    features, out_dtype, takes_codes = job.fields.x_stride, spec.out_dtype, spec.x_scale is not None
    dtypes = {dtype: DTYPES[dtype] for dtype in _input_dtypes(spec)}
    copy, run, threads = type(job.fields).from_buffer_copy, library.run_layer, torch.get_num_threads
    product = None if takes_codes or weight.zero_point is not None else product

    def call(x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Decoding is bound by this function's time, so it checks and fills in only what changes between calls."""
        x, dtype = x.contiguous(), dtypes.get(x.dtype)
        *leading, last = x.shape
        if dtype is None or last != features or not x.is_cpu or not (at := x.data_ptr()):
            raise mismatch_error("input", x, f"rows of {features} values of {' or '.join(map(str, dtypes))}")
        fields, out = copy(job.fields), x.new_empty((*leading, n), dtype=out_dtype)
        fields.rows, fields.out, fields.threads = (rows := x.numel() // last), out.data_ptr(), threads()
        if takes_codes:
            fields.codes = (x := stepwise.padded_codes(x, width, spec)).data_ptr()
        else:
            fields.x, fields.x_dtype = at, dtype
            if spec.gate:
                fields.up = at + spec.in_features * x.itemsize
        if residual is not None:
            fields.residual = _address_like(residual := residual.contiguous(), out)
        if product is not None and rows >= MANY_ROWS:
            codes, scales = x.new_empty((rows, width), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
            fields.codes, fields.x_scales = codes.data_ptr(), scales.data_ptr()
            if library.quantize(fields):
                raise out_of_memory()
            fields.x, fields.accumulators = None, (sums := product(codes, weight.codes)).data_ptr()  # noqa: F841
        if run(fields):
            raise out_of_memory()
        return out

    return call


def conv(library: ctypes.CDLL, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights) -> Call:
    job, given, dtypes = layer_job(spec, weight, norms, codes_dims=2), spec.window, _input_dtypes(spec)
    assert given is not None
    # The kernels pad only with zeros. Under a 1x1 window they do not pad at all, and get just the pixels that are read.
    pads_first = given.is_padded and (given.mode != "zeros" or given.taps == 1)
    window = given._replace(before=(0, 0), after=(0, 0)) if pads_first else given
    skips = window.taps == 1 and window.stride != (1, 1)
    window = window._replace(stride=(1, 1)) if skips else window
    layout = torch.channels_last if spec.channels_last else torch.contiguous_format

    @functools.lru_cache(maxsize=8)
    def for_shape(shape: torch.Size) -> tuple[Any, tuple[int, ...]]:
        size = window.output(window.padded(shape[2:])) if len(shape) == 4 else (0, 0)
        if min(*window.kernel, *window.stride, *window.dilation, *size, *shape) < 1 or shape[1] != spec.in_features:
            raise InputError(f"a convolution of {spec.in_features} channels with {window} cannot take {list(shape)}")
        fields = type(job.fields).from_buffer_copy(job.fields)
        fields.images, _, fields.in_height, fields.in_width = shape
        fields.rows, fields.out_channels_first = shape.numel() // fields.k, not spec.channels_last
        fields.out_height, fields.out_width = size
        fields.kernel_height, fields.kernel_width = window.kernel
        fields.stride_height, fields.stride_width = window.stride
        fields.dilation_height, fields.dilation_width = window.dilation
        fields.pad_top, fields.pad_left = window.before
        return fields, (shape[0], len(weight.codes), *size)

    def call(x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = reference.padded(x, given, 0 if spec.x_scale is None else spec.x_zero_point) if pads_first else x
        x = x[:, :, :: given.stride[0], :: given.stride[1]] if skips else x
        template, shape = for_shape(x.shape)
        fields, channels_first = type(template).from_buffer_copy(template), x.stride(1) != 1
        x = x.contiguous(memory_format=torch.contiguous_format if channels_first else torch.channels_last)
        if x.dtype not in dtypes or not x.is_cpu or not (at := x.data_ptr()):
            raise mismatch_error("input", x, " or ".join(map(str, dtypes)))
        if stepwise.is_laid_out(x, fields.width, window.groups):
            fields.codes = at
        else:
            fields.x, fields.x_dtype, fields.x_channels_first = at, DTYPES[x.dtype], channels_first
        out = torch.empty(shape, dtype=spec.out_dtype, device=x.device, memory_format=layout)
        fields.out, fields.threads = out.data_ptr(), torch.get_num_threads()
        if residual is not None:
            fields.residual = _address_like(residual := residual.contiguous(memory_format=layout), out)
        if library.run_layer(fields):
            raise out_of_memory()
        return out

    return call


def experts(library: ctypes.CDLL, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights) -> Call:
    return functools.partial(_run_experts, library, spec, weight, norms)


def _address_like(residual: Tensor, out: Tensor) -> int:
    is_alike = residual.shape == out.shape and residual.dtype == out.dtype
    if not (is_alike and residual.is_cpu and (at := residual.data_ptr())):
        raise mismatch_error("residual", residual, f"{out.dtype} {list(out.shape)}")
    return at


def _run_experts(
    library: ctypes.CDLL, spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, x: Tensor, index: Tensor
) -> Tensor:
    job, rows, slots = layer_job(spec, weight, norms, codes_dims=3), len(x), index.numel()
    if slots % rows or (job.fields.multiplier_stride and slots != rows):
        raise InputError(f"experts got {rows} rows for {slots} choices of an expert")
    job.fields.rows, job.fields.slots = rows, slots
    job.point("x", x, rows * spec.in_features, FLOAT_DTYPES, "x_dtype")
    job.point("index", index.long(), slots, (torch.int64,))
    out = x.new_empty((slots, job.fields.n), dtype=spec.out_dtype)
    job.fields.out = out.data_ptr()
    job.run(library.run_layer)
    return out


def _input_dtypes(spec: LayerSpec) -> tuple[torch.dtype, ...]:
    return FLOAT_DTYPES if spec.x_scale is None else INT8


def layer_job(spec: LayerSpec, weight: QuantizedWeight, norms: NormWeights, codes_dims: int) -> Job:
    """A job with all the fields that do not depend on the input."""
    codes, (taps, groups) = weight.codes, (1, 1) if spec.window is None else (spec.window.taps, spec.window.groups)
    if codes.dim() != codes_dims or not codes.numel() or codes.shape[-1] % taps or groups < 1 or len(codes) % groups:
        raise mismatch_error("weight", codes, f"{codes_dims} dimensions, for {taps} taps and {groups} groups")
    k, width, outputs = spec.in_features // groups, codes.shape[-1] // taps, codes.shape[:-1].numel()
    if width % (multiple := spec.block if spec.rotate else 4) or not 0 < k <= width:
        raise mismatch_error("weight", codes, f"rows of {k} codes, padded to a multiple of {multiple}")
    if spec.out_dtype not in FLOATS_OR_CODES or (spec.out_dtype == torch.int8) != bool(spec.out_scale):
        raise InputError(f"a layer cannot give {spec.out_dtype} with the output scale {spec.out_scale}")
    items = len(codes) if codes_dims == 3 else groups
    job = Job(
        "Layer",
        k=k,
        width=width,
        items=items,
        n=outputs // items,
        x_stride=spec.in_features * (2 if spec.gate else 1),
        up_stride=2 * spec.in_features,
        rotate=spec.block * spec.rotate,
        norm=FUNCTIONS[spec.norm],
        eps=spec.eps,
        offset=spec.offset,
        gate=FUNCTIONS[spec.gate],
        gate_param=spec.gate_param,
        x_scale=spec.x_scale or 0,
        x_zero_point=spec.x_zero_point,
        batch_eps=spec.batch_eps,
        activation=FUNCTIONS[spec.activation],
        activation_param=spec.activation_param,
        out_inverse=1 / (spec.out_scale or 1),
        out_zero_point=spec.out_zero_point,
        out_dtype=DTYPES[spec.out_dtype],
    )
    if codes_dims == 3 and weight.multiplier is not None and weight.multiplier.dim() == 2:
        job.fields.multiplier_stride = k
    job.point("weight", codes, codes.numel(), INT8)
    job.point("weight_scale", weight.scale, outputs, FLOAT32)
    job.point("bias", weight.bias, outputs, (*FLOAT_DTYPES, torch.int32), "bias_dtype")
    job.point("multiplier", weight.multiplier, k * (items if job.fields.multiplier_stride else groups), FLOAT32)
    job.point("input_scale", weight.input_scale, 1, FLOAT32)
    job.point("input_zero_point", weight.input_zero_point, 1, INT32)
    job.point("weight_sum", weight.sums, outputs, INT32)
    job.point("weight_zero_point", weight.zero_point, outputs, INT32)
    if spec.norm:
        job.fields.norm_groups = count = _row_groups(norms.weight)
        job.point_alike({"norm_weight": norms.weight, "norm_bias": norms.bias}, count * k, "norm_dtype")
    if norms.gain is not None:
        job.fields.gain_groups = count = _row_groups(norms.gain)
        job.point("gain", norms.gain, count * outputs, FLOAT_DTYPES, "gain_dtype")
    if norms.batch_mean is not None:
        vectors = {name: vector for name, vector in norms._asdict().items() if name.startswith("batch")}
        job.point_alike(vectors, outputs, "batch_dtype")
    return job


def _row_groups(vectors: Tensor | None) -> int:
    return 1 if vectors is None else vectors.shape[:-1].numel()
