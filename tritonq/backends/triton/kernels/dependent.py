"""Dependent launch, on sm_90 and later: a kernel starts while the one before it still runs, and waits inside.

That hides the gap between launches, which is a large share of a decode step's short kernels.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LINE = tl.constexpr(128)

#: The cache lines that a program prefetches. With one program to an SM, memory delivers them in a few microseconds.
_LINES = tl.constexpr(512)


@triton.jit
def wait_for_inputs(DEPENDENT: tl.constexpr) -> None:
    """Every load and every store comes after this, as the kernel before may still read the memory that we write."""
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit(do_not_specialize=["rounds"])
def late_copy_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    idle_ptr: tl.tensor,
    rounds: tl.tensor,
    COUNT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For the self-check. It lets the next kernel start, idles for `rounds` trips to L2, and only then copies."""
    BLOCK: tl.constexpr = 1024
    wait_for_inputs(DEPENDENT)
    for _ in range(rounds):
        tl.atomic_add(idle_ptr, 1)
    offs = tl.arange(0, BLOCK)
    for start in range(0, COUNT, BLOCK):
        tl.store(out_ptr + start + offs, tl.load(x_ptr + start + offs, start + offs < COUNT), start + offs < COUNT)


@triton.jit
def prefetch(
    w_ptr: tl.tensor, start_n: tl.tensor, split: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Bring the start of a tile's weights into L2. It reads no value, so it may come before `wait_for_inputs`."""
    SPAN: tl.constexpr = _LINES // BLOCK_N
    lines = tl.arange(0, _LINES)
    rows = tl.minimum(start_n + lines // SPAN, N - 1).to(tl.int64)
    _into_l2(w_ptr + rows * K + tl.minimum((split * SPAN + lines % SPAN) * _LINE, K - 1))


@triton.jit
def prefetch_vector(ptr: tl.tensor, K: tl.constexpr) -> None:
    """The same for K values, if `ptr` is not None."""
    if ptr is not None:
        STEP: tl.constexpr = 8 * _LINE // ptr.dtype.element_ty.primitive_bitwidth
        for start in tl.static_range(0, K, STEP * _LINES):
            _into_l2(ptr + tl.minimum(start + tl.arange(0, _LINES) * STEP, K - 1))


@triton.jit
def _into_l2(ptrs: tl.tensor) -> None:
    addresses = ptrs.to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1)
