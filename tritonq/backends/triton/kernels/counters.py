"""Atomic counters by which the programs of one launch synchronise. They lie in scratch memory that nobody has cleared.

Clearing would be a launch of its own, and counters kept between launches would be shared by streams and CUDA graphs. So
a counter in use carries a tag in its high 48 bits. Whoever finds no tag sets it, with a count of 0, and whoever counts
last takes it off. The tag reads as an unusual NaN in every float format and holds the code -128 twice, so leftovers of
real tensors do not look like it.
"""

import triton
import triton.language as tl

from tritonq.backends.triton.tiling.configs import MOST_COUNTED

_TAG = tl.constexpr(0x7FA5_8080_FFB3_0000)
_COUNT = tl.constexpr(MOST_COUNTED)


@triton.jit
def join(counter_ptr: tl.tensor) -> None:
    """Each program calls this before it uses the counter, and then counts at least once."""
    seen = tl.load(counter_ptr, volatile=True)
    tag = tl.full((), _TAG, tl.int64)
    # A tagged counter is never 0, so then the swap does nothing. Nor does it if another program has come first.
    tl.atomic_cas(counter_ptr, tl.where(seen - (seen & _COUNT) == tag, 0, seen), tag, sem="relaxed")


@triton.jit
def count(counter_ptr: tl.tensor, total: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Add one of `total` counts, and return how many came before it.

    With the order "acq_rel", what this program has stored is visible to those that count later.
    """
    if ORDER != "relaxed":
        tl.debug_barrier()  # one thread counts for the whole program
    before = (tl.atomic_add(counter_ptr, 1, sem=ORDER) & _COUNT).to(tl.int32)
    if before == total - 1:
        tl.store(counter_ptr, 0)
    return before


@triton.jit
def wait_for(counter_ptr: tl.tensor, least: tl.tensor) -> None:
    while (tl.atomic_add(counter_ptr, 0, sem="acquire") & _COUNT) < least:
        pass
