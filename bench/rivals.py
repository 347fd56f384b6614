"""Ways to run one linear layer. Each takes a copy of the float layer, and returns a function of the input."""

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritonq import backends
from tritonq.core.config import Epilogue, Quantizer
from tritonq.nn import Int8Linear

Forward = Callable[[Tensor], Tensor]
Rival = Callable[[nn.Linear, Tensor], Forward]


def _float(layer: nn.Linear, example: Tensor) -> Forward:
    return layer


def _tritonq(layer: nn.Linear, example: Tensor) -> Forward:
    return Int8Linear.from_float(layer)


def _tritonq_matmul(layer: nn.Linear, example: Tensor) -> Forward:
    """The matmul alone, on an input that is quantized already."""
    converted, chosen = Int8Linear.from_float(layer), backends.select(example.device)
    codes, scale = chosen.quantize(example, Quantizer(converted.codes.shape[1], True, converted.multiplier))
    weight, epilogue = converted.codes, Epilogue(example.dtype, scale, converted.weight_scale)
    return lambda x: chosen.matmul(codes, weight, epilogue)


def _per_row(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scale).round().to(torch.int8), scale


def _int_mm_forward(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    rows = x.shape[0]
    codes, scale = _per_row(x)
    if x.is_cuda and rows <= 16:  # it refuses so few rows
        codes = F.pad(codes, (0, 0, 0, 32 - rows))
    return (torch._int_mm(codes, weight.T)[:rows] * scale * weight_scale.T).to(x.dtype)


def _int_mm(layer: nn.Linear, example: Tensor) -> Forward:
    """`torch._int_mm` between a compiled quantize and a compiled dequantize."""
    weight, scale = _per_row(layer.weight)
    forward = torch.compile(_int_mm_forward, dynamic=False, fullgraph=True)
    return lambda x: forward(x, weight, scale)


def _torchao(layer: nn.Linear, example: Tensor) -> Forward:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(layer, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    forward, weight = torch.compile(_linear, dynamic=False), layer.weight
    return lambda x: forward(x, weight)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def _gemlite(layer: nn.Linear, example: Tensor) -> Forward:
    from gemlite.helper import A8W8_int8_dynamic

    return A8W8_int8_dynamic(device=example.device, dtype=example.dtype).from_linear(layer)


#: The float baseline and tritonq. A failure in one of these stops a benchmark.
REQUIRED: dict[str, Rival] = {"float": _float, "tritonq": _tritonq, "tritonq matmul": _tritonq_matmul}


def peers(device: torch.device) -> dict[str, Rival]:
    """The other int8 paths that are installed and made for `device`."""
    rivals: dict[str, Rival] = {"int_mm": _int_mm}
    if importlib.util.find_spec("torchao"):
        rivals["torchao"] = _torchao
    if importlib.util.find_spec("gemlite") and device.type == "cuda":
        rivals["gemlite"] = _gemlite
    return rivals
