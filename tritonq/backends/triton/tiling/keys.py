"""What a tuning result is filed under."""

import bisect
from typing import NamedTuple

import torch

from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core.config import Epilogue, Quantizer, Window, dtype_name, next_power_of_2

#: A result measured at one of these M serves every M above the one before. The last also serves all beyond it.
#: A linear layer has at most 17 entries. The edge at 64 is where the decode kernels end.
BUCKETS = {
    "quantize": (16, 64, 512, 8192),
    "matmul": (16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192),
    "linear": (16,),  # the quantize and the matmul together, which can be one launch
    "experts": (16, 32, 64, 256, 1024, 4096, 16384, 65536),  # slots: tokens times the experts that each one takes
    "bmm": (16, 64, 256, 1024, 4096),
    "conv": (256, 1024, 2048, 4096, 8192, 16384, 65536, 262144),  # output pixels of the whole batch
}


class Key(NamedTuple):
    gpu: str
    triton: str  # major.minor
    op: str
    dtypes: str  # input->output
    epilogue: str  # the optional steps that are fused in, joined by "+"
    n: int  # 0 for quantize
    k: int
    m: int  # the bucket

    def detail(self, name: str) -> int:
        """The number in a step such as "experts=8"."""
        return int(dict(step.partition("=")[::2] for step in self.epilogue.split("+"))[name])


def bucket(op: str, m: int) -> int:
    edges = BUCKETS[op]
    return edges[min(bisect.bisect_left(edges, m), len(edges) - 1)]


def quantize_key(gpu: Gpu, m: int, k: int, dtype: torch.dtype, quantizer: Quantizer) -> Key:
    steps = {
        "smooth": quantizer.multiplier is not None,
        "rotate": quantizer.rotate,
        "static": quantizer.scale is not None,
    }
    if (prologue := quantizer.prologue) is not None:
        steps |= {f"{prologue.norm}_norm": prologue.norm is not None, f"{prologue.gate}_gate": prologue.up is not None}
    return _key(gpu, "quantize", dtype, torch.int8, steps, 0, k, m)


def matmul_key(gpu: Gpu, m: int, n: int, k: int, epilogue: Epilogue, op: str = "matmul", detail: str = "") -> Key:
    """For any of the int8 products. `detail` is what else shapes the launch, such as the number of experts."""
    steps = {
        detail: bool(detail),
        "x_zero_point": epilogue.x_zero_point is not None,
        "weight_zero_point": epilogue.weight_zero_point is not None,
        "bias": epilogue.bias is not None,
        str(epilogue.activation): epilogue.activation is not None,
    }
    return _key(gpu, op, torch.int8, epilogue.out_dtype, steps, n, k, m)


def linear_key(gpu: Gpu, m: int, k: int, dtype: torch.dtype, quantizer: Quantizer, n: int, epilogue: Epilogue) -> Key:
    before = quantize_key(gpu, m, k, dtype, quantizer).epilogue
    key = matmul_key(gpu, m, n, quantizer.width, epilogue, "linear", before)
    return key._replace(dtypes=f"{dtype_name(dtype)}->{dtype_name(epilogue.out_dtype)}")


def experts_key(gpu: Gpu, slots: int, experts: int, n: int, k: int, epilogue: Epilogue) -> Key:
    return matmul_key(gpu, slots, n, k, epilogue, "experts", f"experts={experts}")


def bmm_key(gpu: Gpu, batch: int, m: int, n: int, k: int, epilogue: Epilogue) -> Key:
    """Every size may change from call to call, so all are rounded up to powers of two."""
    return matmul_key(
        gpu, m, next_power_of_2(n), next_power_of_2(k), epilogue, "bmm", f"batch={next_power_of_2(batch)}"
    )


def conv_key(gpu: Gpu, m: int, n: int, k: int, window: Window, channels_last: bool, epilogue: Epilogue) -> Key:
    """`n` and `k` are one group's."""
    detail = f"taps={window.taps}+groups={window.groups}" + "+channels_last" * channels_last
    return matmul_key(gpu, m, n, k, epilogue, "conv", detail)


def _key(
    gpu: Gpu, op: str, source: torch.dtype, target: torch.dtype, steps: dict[str, bool], n: int, k: int, m: int
) -> Key:
    dtypes = f"{dtype_name(source)}->{dtype_name(target)}"
    epilogue = "+".join(name for name, present in steps.items() if present)
    return Key(gpu.name, gpu.triton_version, op, dtypes, epilogue, n, k, bucket(op, m))
