"""What a back end offers."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.core import reference
from tritonq.core.attention import Attention, CacheView, Positions, attend, turn
from tritonq.core.config import Epilogue, Quantizer, QuantParams
from tritonq.core.decoder import Half
from tritonq.core.spec import LayerSpec, NormWeights
from tritonq.core.weight import QuantizedWeight

#: A whole layer: `call(x, residual=None)`, or for experts `call(x, index)`. `x` is not empty.
#: It keeps the memory that its weights had when it was made, and sees writes to that, but not new tensors.
Call = Callable[..., Tensor]
Bind = Callable[[LayerSpec, QuantizedWeight, NormWeights], Call]

Context = tuple[CacheView, Positions]
#: `call(x, contexts)`, for `x` [batch, tokens, features] and a context for each attention in it. `x` is not empty.
#: It returns None, and has done nothing, if it has no kernel for them.
DecoderCall = Callable[[Tensor, Sequence[Context]], Tensor | None]


class Form(NamedTuple):
    """All about a context that a kernel may be compiled for. Lengths are not among that."""

    cache: Literal["dynamic", "static", "paged"]  # a static cache has its length in a tensor
    is_int8: bool = False
    has_key_offset: bool = False
    rotary: tuple[int, torch.dtype] | None = None  # the width and the dtype of its tables
    scales_queries: bool = False
    mask: torch.dtype | None = None
    bias: torch.dtype | None = None


def has_memory(tensor: Tensor) -> bool:
    """Whether its address leads to values. That of a wrapper, a meta tensor or a freed one is only an offset."""
    try:
        return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
    except RuntimeError:  # it has no storage at all
        return False


def _reference_attention(spec: Attention) -> DecoderCall:
    return lambda qkv, contexts: attend(spec, qkv, *contexts[0])


class Backend(NamedTuple):
    name: str
    detail: str  # how it runs, and why no faster one does

    # Whole layers. Each back end decides how to split one into launches or native calls.
    linear: Bind  # [..., K] to [..., N]
    conv: Bind  # [B, C, H, W] to [B, N, H', W']
    experts: Bind  # [M, K] and the expert of each slot [S] to [S, N]

    # Single steps, for `tritonq.ops` and the modules with quantized input and output. `reference` defines each.
    quantize: Callable[[Tensor, Quantizer], tuple[Tensor, Tensor]]
    matmul: Callable[[Tensor, Tensor, Epilogue], Tensor]
    bmm: Callable[[Tensor, Tensor, Epilogue], Tensor]
    activation: Callable[[Tensor, QuantParams, QuantParams, str | None, float, Tensor | None], Tensor]
    softmax: Callable[[Tensor, QuantParams, QuantParams], Tensor]

    attention: Callable[[Attention], DecoderCall] = _reference_attention  # `core.attention` defines it
    turn: Callable[[Tensor, Attention, Tensor | None, Tensor | None], Tensor] = turn  # its first step alone
    attention_tokens: float = 0  # `attention` beats PyTorch's for up to this many new tokens in a sequence
    stack: Callable[[Sequence[Half], int, torch.dtype], DecoderCall] | None = None  # halves in turn, as one call
    stack_rows: float = math.inf  # `stack` beats separate linear layers for up to this many rows
    routes: bool = True  # whether `stack` takes a mixture of experts
    # `precompile(halves, attentions, x)` readies the kernels of those for every length, for inputs like `x`.
    precompile: Callable[[Sequence[Half], Sequence[tuple[Attention, Form]], Tensor], None] | None = None
    watch: Callable[..., Callable[[], bool]] | None = None  # a quicker check for `nn.plans`: see `cpu.watch`

    gpu: Gpu | None = None  # the key of its tuning results
    sums: Callable[..., Tensor] = reference.sums  # of codes, for zero points
    failed_checks: Callable[[], list[str]] = list  # what has been found not to work since it was chosen

    def __str__(self) -> str:
        return f"{self.name} ({'; '.join([self.detail, *self.failed_checks()])})"
