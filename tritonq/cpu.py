"""The CPU back end: exact int8 products on oneDNN, with no second copy of the weights.

Without VNNI, oneDNN adds pairs of uint8 x int8 products in int16 and saturates without a word. So each route to it
must get an extreme product right on this machine, under this process's settings, before it is used.
"""

import functools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from tritonq import reference
from tritonq.config import BLOCK, Epilogue, Grid, Quantizer

Product = Callable[[Tensor, Tensor], Tensor]

#: Up to this many rows it is cheaper to lay out the input for oneDNN than the weights.
_FEW_ROWS = 32
#: For one or two rows, a weight up to this size is widened to fp32 sooner than oneDNN sets up its call.
_SMALL_WEIGHT = 1 << 20

_HADAMARD = reference.rotate(torch.eye(BLOCK, dtype=torch.float32, device="cpu"))
_UNIT_SCALE = torch.ones(1, dtype=torch.float32, device="cpu")
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int64, device="cpu")


def _times_hadamard(blocks: Tensor) -> Tensor:
    return torch.mm(blocks, _HADAMARD, out=torch.empty_like(blocks))  # autocast leaves `out=` alone


@functools.cache
def _blas_ignores_batch_size() -> bool:
    blocks = torch.arange(1024.0 * BLOCK, dtype=torch.float32, device="cpu").square().sin().view(-1, BLOCK)
    together = _times_hadamard(blocks)
    return all(torch.equal(_times_hadamard(blocks[-rows:]), together[-rows:]) for rows in (*range(1, 50), 127, 513))


def _rotate(x: Tensor) -> Tensor:
    """`reference.rotate` as one matmul, several times faster than butterflies."""
    blocks = x.reshape(-1, BLOCK)
    if not _blas_ignores_batch_size():
        # A row's codes would depend on its neighbours. Adding and taking away three times a block's L1 norm rounds the
        # block to a grid on which every order of summation is exact.
        anchor = blocks.abs().sum(dim=1, keepdim=True).mul_(3)
        blocks = (blocks + anchor).sub_(anchor)
    return _times_hadamard(blocks).view(x.shape)


def quantize(x: Tensor, quantizer: Quantizer) -> tuple[Tensor, Tensor]:
    x = reference.smooth(x.contiguous(), quantizer)
    return reference.encode(_rotate(x) if quantizer.rotate else x, quantizer)


def _pack(right: Tensor) -> Tensor:
    return right.to_mkldnn().transpose(0, 1)


def _onednn(left: Tensor, packed_right: Tensor) -> Tensor:
    """`left @ right.T` in fp32. `left` is read in place."""
    return torch.ops.onednn.qlinear_pointwise(
        left, 1.0, 0, packed_right, _UNIT_SCALE, _NO_ZERO_POINT, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _split_product(x: Tensor, weight: Tensor) -> Tensor:
    """Write `x` as the difference of two parts, each too small to saturate int16, and multiply them apart."""
    if x.shape[0] <= _FEW_ROWS:  # 2 * 255 * 64 < 2**15
        half = x >> 1
        plus, minus = _onednn(weight, _pack(torch.cat([half, half - x]))).T.contiguous().chunk(2)
    else:  # 2 * 128 * 128 <= 2**15; 0 - (-128) wraps to the byte 128
        packed, positive = _pack(weight), x.clamp(min=0)
        plus, minus = (_onednn(part.view(torch.uint8), packed) for part in (positive, positive - x))
    if x.shape[1] > reference.EXACT_DEPTH and any(max(-part.amin(), part.amax()) >= 2**23 for part in (plus, minus)):
        return reference.accumulate(x, weight)  # oneDNN answers in fp32, which no longer holds these sums exactly
    return plus.sub_(minus)


class _Scratch(threading.local):
    """A new buffer of this size would be paged in on every call."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.floats = torch.empty(_SMALL_WEIGHT, dtype=torch.float32, device="cpu")


_SCRATCH = _Scratch()


def _widened_product(x: Tensor, weight: Tensor) -> Tensor:
    """In fp32, with a share of the outputs for each thread, which BLAS would not give a single row."""
    (n, k), shares = weight.shape, math.gcd(len(weight), torch.get_num_threads())
    floats = _SCRATCH.floats[: n * k].view(n, k).copy_(weight).view(shares, -1, k)
    out = floats.new_empty(shares, n // shares, len(x))
    torch.bmm(floats, x.float().T.expand(shares, k, -1), out=out)  # autocast leaves `out=` alone
    return out.view(n, -1).T.contiguous()


def _product_without_vnni(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) <= 2 and weight.numel() <= _SMALL_WEIGHT:
        # No partial sum may pass 2**24, whatever the order in which BLAS adds.
        if x.shape[1] <= reference.EXACT_DEPTH or x.int().abs_().sum(dim=1).max() <= 2**24 // 128:
            return _widened_product(x, weight)
    return _split_product(x, weight)


def _vnni_product(x: Tensor, weight: Tensor) -> Tensor:
    # A view through one dimension resets the stride of a dimension of size 1, which _int_mm would misread.
    return torch._int_mm(x.view(-1).view(x.shape), weight.view(-1).view(weight.shape).T)


def _is_exact(product: Product) -> bool:
    extremes = torch.tensor([127, -128, -127, 1], dtype=torch.int8, device="cpu")
    weight = extremes.repeat(16)[:, None].repeat(1, 128)
    inputs = [weight[:rows] for rows in (1, 4, 2 * _FEW_ROWS)]
    try:
        return all(torch.equal(product(x, weight).long(), x.long() @ weight.long().T) for x in inputs)
    except (RuntimeError, AttributeError):  # this build of torch lacks the op
        return False


@functools.cache
def route() -> tuple[str, Product]:
    """The fastest exact way to multiply on this machine, and its name."""
    # _int_mm reaches oneDNN only with AVX-512 VNNI. Elsewhere it is a scalar loop, many times slower than fp32.
    if torch.cpu.get_capabilities().get("avx512_vnni") and _is_exact(_vnni_product):
        return "oneDNN with VNNI", _vnni_product
    if _is_exact(_split_product):
        return "oneDNN with split inputs", _product_without_vnni
    return "fp32 matmul, as oneDNN has no exact int8 here", reference.accumulate


def matmul(x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    _, product = route()
    return reference.finish(product(x.contiguous(), weight.contiguous()), epilogue)


experts = functools.partial(reference.experts, matmul=matmul)
shared = functools.partial(reference.shared, matmul=matmul)
bmm = functools.partial(reference.bmm, matmul=matmul)
conv = functools.partial(reference.conv, matmul=matmul)
pixels = functools.partial(reference.pixels, rotate=_rotate)
softmax = reference.softmax


def activation(
    x: Tensor, source: Grid, target: Grid, name: str | None, param: float, slopes: Tensor | None = None
) -> Tensor:
    """By a table of the 256 possible results."""
    if slopes is not None or x.dtype != torch.int8:
        return reference.activation(x, source, target, name, param, slopes)
    table = reference.activation(torch.arange(-128, 128, device="cpu"), source, target, name, param)
    return table[x.int() + 128]
