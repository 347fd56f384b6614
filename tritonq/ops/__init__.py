"""Int8 ops on tensors. Each is registered with torch.library and runs on the back end that fits its device."""

from tritonq.ops.bmm import bmm
from tritonq.ops.matmul import matmul
from tritonq.ops.quantize import quantize

__all__ = ["bmm", "matmul", "quantize"]
