"""Compare quantizing and attention with the reference before a CPU's first use. It takes a few milliseconds."""

import torch
from torch import Tensor

from tritonq.backends.protocol import Backend
from tritonq.core import reference
from tritonq.core.attention import Attention, CacheView, Positions, Storage, attend, encode
from tritonq.core.config import Quantizer


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def first_wrong_step(backend: Backend) -> str | None:
    if not all(_quantizes(backend, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)):
        return "quantizing"
    return None if all(_attends(backend, tokens, is_int8) for tokens in (1, 12) for is_int8 in (0, 1)) else "attention"


def _values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(sum(shape)))


def _quantizes(backend: Backend, dtype: torch.dtype) -> bool:
    x, quantizer = _values(3, 100).to(dtype), Quantizer(128, True, _values(100).exp())
    return all(map(torch.equal, backend.quantize(x, quantizer), reference.quantize(x, quantizer)))


def _attends(backend: Backend, tokens: int, is_int8: int) -> bool:
    spec, old = Attention(2, 1, 32, 0.2), _values(2, 1, 1, 20 + tokens, 32)
    qkv, angles = _values(1, tokens, spec.inputs), _values(1, tokens, 32)
    positions = Positions(angles.cos(), angles.sin(), is_causal=True)
    ours, theirs = (CacheView(Storage(*(encode(old) if is_int8 else old.clone())), 0, 20) for _ in range(2))
    actual, expected = backend.attention(spec)(qkv, [(ours, positions)]), attend(spec, qkv, theirs, positions)
    return actual is not None and torch.allclose(actual, expected, rtol=0, atol=2e-2 if is_int8 else 2e-3)
