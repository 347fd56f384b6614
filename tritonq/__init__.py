"""Int8 (W8A8) inference for PyTorch models on Triton kernels: `tritonq.convert(model)`."""

from typing import Any as _Any

from tritonq import legacy as _legacy
from tritonq import nn, ops
from tritonq.backends.choice import use_backend
from tritonq.blocks import register_block
from tritonq.checkpoint.io import load, save
from tritonq.checkpoint.state_dict import dequantize_state_dict, quantize_state_dict
from tritonq.conversion.convert import convert
from tritonq.conversion.lora import merge_lora
from tritonq.conversion.report import report
from tritonq.conversion.reverse import dequantize
from tritonq.core.errors import TritonqError, TritonqWarning
from tritonq.nn.qtensor import QTensor
from tritonq.plugins import registration as _registration
from tritonq.tuner.autotune import autotune

__version__ = "0.1.0"

__all__ = [
    "QTensor",
    "TritonqError",
    "TritonqWarning",
    "autotune",
    "convert",
    "dequantize",
    "dequantize_state_dict",
    "load",
    "merge_lora",
    "nn",
    "ops",
    "quantize_state_dict",
    "register_block",
    "report",
    "save",
    "use_backend",
]


def __getattr__(name: str) -> _Any:
    """`TritonqConfig` imports transformers, which is slow and optional. So it is not in `__all__` either."""
    if name != "TritonqConfig":
        raise AttributeError(f"module 'tritonq' has no attribute {name!r}")
    from tritonq.plugins.transformers_quantizer import TritonqConfig

    return TritonqConfig


_registration.install()
_legacy.install()
