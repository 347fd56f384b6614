"""Run a `@triton.jit` kernel in Triton's interpreter, for one launch.

Triton's own switch, TRITON_INTERPRET=1, must be set before anything imports Triton and then holds for the whole
process. This module leans on the interpreter's internals to do without it.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
import triton.language as tl

from tritonq.core.errors import BackendError

#: The interpreter keeps its program id in a global and patches `triton.language` while it runs.
_LOCK = threading.Lock()


def run(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    # A GPU overflows and makes NaN in silence; NumPy would warn.
    with _LOCK, np.errstate(all="ignore"), _bf16_operands():
        if not isinstance(kernel, triton.JITFunction):  # TRITON_INTERPRET=1 is set
            kernel[grid](*args, **options)
            return
        with _interpreted_calls():
            _interpreted(kernel.fn)[grid](*args, **options)


@functools.cache
def _internals() -> tuple[Any, Any]:
    try:
        from triton.runtime.interpreter import InterpretedFunction, _patch_lang
    except ImportError as error:
        raise BackendError(f"set TRITON_INTERPRET=1 to interpret kernels on Triton {triton.__version__}") from error
    return InterpretedFunction, _patch_lang


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    interpreted_function, _ = _internals()
    return interpreted_function(function)


@contextmanager
def _bf16_operands() -> Iterator[None]:
    """The interpreter holds bf16 as its bits, which its `dot` and its cast from integers would take for the values."""
    from triton.runtime.interpreter import interpreter_builder as builder

    dot, cast = builder.create_dot, builder.cast_impl

    def widened(operand: Any) -> Any:
        return cast(operand, tl.float32) if operand.dtype == tl.bfloat16 else operand

    builder.create_dot = lambda a, b, *rest: dot(widened(a), widened(b), *rest)
    builder.create_si_to_fp = lambda x, to: cast(cast(x, tl.float32) if to.scalar == tl.bfloat16 else x, to)
    try:
        yield
    finally:
        del builder.create_dot, builder.create_si_to_fp


@contextmanager
def _interpreted_calls() -> Iterator[None]:
    """Let a kernel call other jitted functions, ours and those of Triton's standard library."""
    _, patch_language = _internals()
    patches = patch_language(tl.sum.fn)  # the standard library reaches the language through `core`, not `tl`
    refuse_call = triton.JITFunction.__call__
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn).rewrite()(*args, **kwargs)
    try:
        yield
    finally:
        triton.JITFunction.__call__ = refuse_call
        patches.restore()
