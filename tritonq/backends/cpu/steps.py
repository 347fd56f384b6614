"""Single steps on the CPU kernels. Each is defined by its namesake in `reference`, for operands that are not empty."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonq.backends.cpu.jobs import FLOAT32, FLOATS_OR_CODES, INT8, INT32, Job
from tritonq.backends.cpu.library import DTYPES, FUNCTIONS
from tritonq.core.config import FLOAT_DTYPES, Epilogue, Quantizer, QuantParams
from tritonq.core.errors import InputError


def quantize(library: ctypes.CDLL, x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    """It takes no prologue and no experts, which only whole layers have."""
    (rows, k), width = x.shape, quantizer.width
    assert quantizer.prologue is None and quantizer.expert is None  # noqa: PT018
    assert k <= width and not (quantizer.rotate and width % quantizer.block)  # noqa: PT018
    codes, scales = x.new_empty((rows, width), dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
    job = Job("Layer", rows=rows, k=k, x_stride=k, width=width, rotate=quantizer.block * quantizer.rotate)
    job.fields.codes, job.fields.x_scales = codes.data_ptr(), scales.data_ptr()
    job.point("x", x, rows * k, FLOAT_DTYPES, "x_dtype")
    job.point("multiplier", quantizer.multiplier, k, FLOAT32)
    job.point("input_scale", quantizer.scale, 1, FLOAT32)
    job.point("input_zero_point", quantizer.zero_point, 1, INT32)
    job.run(library.quantize)
    return codes, scales


def matmul(library: ctypes.CDLL, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """Also `bmm`. The kernels sum the rows of `x` themselves, so `x_sum` is not read."""
    shapes_fit = x.shape[:-2] == weight.shape[:-2] and x.shape[-1] == weight.shape[-1]
    if not shapes_fit or epilogue.out_dtype not in FLOATS_OR_CODES:
        raise InputError(f"cannot multiply {list(x.shape)} by {list(weight.shape)} into {epilogue.out_dtype}")
    rows, outputs, zero_point = x.shape[:-1].numel(), weight.shape[:-1].numel(), epilogue.x_zero_point
    if extra := -x.shape[-1] % 4:  # with the input's zero point in its pads, no sum changes
        pads = torch.as_tensor(0 if zero_point is None else zero_point, device=x.device).to(torch.int8)
        x, weight = torch.cat([x, pads[..., None].expand(*x.shape[:-1], extra)], dim=-1), F.pad(weight, (0, extra))
    job = Job(
        "Layer",
        rows=rows,
        width=x.shape[-1],
        items=x.shape[:-2].numel(),
        n=weight.shape[-2],
        activation=FUNCTIONS[epilogue.activation],
        activation_param=epilogue.activation_param,
        out_dtype=DTYPES[epilogue.out_dtype],
        out_zero_point=int(epilogue.out_zero_point or 0),
    )
    if (scale := epilogue.out_scale) is not None:
        job.fields.out_inverse = float(scale.reciprocal()) if isinstance(scale, Tensor) else 1 / scale
    for name, value, dtypes in (("x_scale", epilogue.x_scale, FLOAT32), ("x_zero_point", zero_point, INT32)):
        if isinstance(value, Tensor):
            job.point(f"{name}s", value, rows, dtypes)
        else:
            setattr(job.fields, name, value or 0)
    job.point("codes", x, x.numel(), INT8)
    job.point("weight", weight, weight.numel(), INT8)
    job.point("weight_scale", epilogue.weight_scale, outputs, FLOAT32)
    job.point("weight_sum", epilogue.weight_sum, outputs, INT32)
    job.point("weight_zero_point", epilogue.weight_zero_point, outputs, INT32)
    job.point("bias", epilogue.bias, outputs, (*FLOAT_DTYPES, torch.int32), "bias_dtype")
    out = x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=epilogue.out_dtype)
    job.fields.out = out.data_ptr()
    job.run(library.run_layer)
    return out


def activation(
    library: ctypes.CDLL,
    x: Tensor,
    source: QuantParams,
    target: QuantParams,
    name: str | None,
    param: float,
    slopes: Tensor | None = None,
) -> Tensor:
    job = Job("Requantize", activation=FUNCTIONS[name], activation_param=param)
    if slopes is not None:
        job.fields.channels = slopes.numel()
        job.point("slopes", slopes.float(), slopes.numel(), FLOAT32)
    rows = x.shape[:2].numel() if job.fields.channels > 1 else 1
    return _requantize(library, job, x, rows, source, target)


def softmax(library: ctypes.CDLL, x: Tensor, source: QuantParams, target: QuantParams) -> Tensor:
    return _requantize(library, Job("Requantize", softmax=1), x, len(x), source, target)


def _requantize(
    library: ctypes.CDLL, job: Job, x: Tensor, rows: int, source: QuantParams, target: QuantParams
) -> Tensor:
    fields, out = job.fields, x.new_empty(x.shape, dtype=torch.int8)
    fields.rows, fields.k, fields.out = rows, x.numel() // rows, out.data_ptr()
    fields.x_scale, fields.x_zero_point = source
    fields.out_inverse, fields.out_zero_point = 1 / target.scale, target.zero_point
    job.point("x", x if x.dtype in FLOATS_OR_CODES else x.float(), x.numel(), FLOATS_OR_CODES, "x_dtype")
    job.run(library.requantize)
    return out
