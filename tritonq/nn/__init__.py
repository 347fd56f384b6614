"""The int8 modules that `convert` installs, those for Brevitas exports, and those with quantized input and output."""

from tritonq.nn.attention import MultiheadAttention
from tritonq.nn.compat.activation import ELU, Hardswish, LeakyReLU, PReLU, ReLU6, Sigmoid, Softmax
from tritonq.nn.compat.bmm import BatchMatMulActivation
from tritonq.nn.compat.brevitas import QuantConv2d, QuantLinear
from tritonq.nn.compat.linear import LinearLeakyReLU, LinearReLU, LinearTanh
from tritonq.nn.conv import Int8Conv1d, Int8Conv2d
from tritonq.nn.embedding import Int8Embedding
from tritonq.nn.experts import Int8Experts
from tritonq.nn.linear import Int8Linear

__all__ = [
    "ELU",
    "BatchMatMulActivation",
    "Hardswish",
    "Int8Conv1d",
    "Int8Conv2d",
    "Int8Embedding",
    "Int8Experts",
    "Int8Linear",
    "LeakyReLU",
    "LinearLeakyReLU",
    "LinearReLU",
    "LinearTanh",
    "MultiheadAttention",
    "PReLU",
    "QuantConv2d",
    "QuantLinear",
    "ReLU6",
    "Sigmoid",
    "Softmax",
]
