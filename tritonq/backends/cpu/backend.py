"""Assemble the CPU back end, and test it on extreme inputs before it is used."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritonq.backends.cpu import decoder, layers, library, steps, watch
from tritonq.backends.cpu.selfcheck import first_wrong_step
from tritonq.backends.protocol import Backend
from tritonq.core.config import Epilogue
from tritonq.core.errors import BackendError

#: With up to this many new tokens, attention's time goes to reading the cache.
_FEW_TOKENS = 8


def backend() -> Backend:
    """Raises BackendError with the cause if the kernels cannot be had, or are wrong."""
    name = library.instruction_set()
    kernels, detail = library.load(name), f"{library.INSTRUCTION_SETS[name].label} kernels"
    if not _is_exact(functools.partial(_our_product, kernels)):
        raise BackendError(f"the {detail} get a test product wrong")
    product = None
    if name == "avx512_vnni" and torch.cpu.get_capabilities().get("amx_int8") and _is_exact(_onednn_product):
        product, detail = _onednn_product, f"{detail}, and oneDNN with AMX for many rows"
    if library.team() is None:
        detail += "; on one thread, as this torch has no OpenMP team to share"
    # With AMX or on Arm, PyTorch's attention over many tokens has matrix units or a library that ours lacks.
    tokens = math.inf if product is None and name.startswith("avx") else _FEW_TOKENS
    rows = math.inf if product is None else layers.MANY_ROWS - 1
    functions: dict[str, Any] = {
        "conv": layers.conv,
        "experts": layers.experts,
        "bmm": steps.matmul,
        "attention": decoder.attention,
        "turn": decoder.turn,
        "stack": decoder.stack,
        "watch": watch.watch,
    }
    functions |= {step.__name__: step for step in (steps.quantize, steps.matmul, steps.activation, steps.softmax)}
    bound: dict[str, Any] = {field: functools.partial(function, kernels) for field, function in functions.items()}
    linear = functools.partial(layers.linear, kernels, product)
    assembled = Backend("cpu", detail, linear, **bound, attention_tokens=tokens, stack_rows=rows)
    if (step := first_wrong_step(assembled)) is not None:
        raise BackendError(f"the {detail} get {step} wrong")
    return assembled


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    # A view through one dimension resets the stride of a dimension of size 1, which _int_mm would misread.
    return torch._int_mm(x, weight.reshape(-1).view(weight.shape).T).contiguous()


def _our_product(kernels: ctypes.CDLL, x: Tensor, weight: Tensor) -> Tensor:
    scales = torch.ones(len(weight), dtype=torch.float32, device="cpu")
    return steps.matmul(kernels, x, weight, Epilogue(torch.float32, 1.0, scales))


def _is_exact(product: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Test a product on extreme codes. Some instructions add pairs of products in int16, and saturate silently."""
    weight = np.repeat(np.resize(np.array([127, -127, 1, -128], dtype=np.int8), (64, 1)), 128, axis=1)
    return all(
        np.array_equal(product(torch.from_numpy(x), torch.from_numpy(weight)).numpy(), x.astype(int) @ weight.T)
        for x in (weight[:2], weight[2:4], np.tile(weight[:3], (11, 1)), weight)
    )
