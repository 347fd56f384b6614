"""Up to three matmuls that read one x, such as q, k and v, in one launch.

Their tiles are numbered as if the weights were stacked, but each keeps its own weights and its own contiguous output,
so nothing is packed or copied. The outputs lie one after another in one buffer.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonq.config import MOST_SHARED, Epilogue, cdiv
from tritonq.kernels import launch
from tritonq.kernels.epilogue import Pointers, arguments, packed_rows, store_tile
from tritonq.kernels.tiles import accumulate, aligned, launch_options, row_pointers, tile_corner
from tritonq.tuning import keys, rules
from tritonq.tuning.configs import MatmulConfig


@triton.jit
def _store(
    acc: tl.tensor,
    ptrs: Pointers,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    EARLIER: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A tile of the output that follows those with EARLIER columns in all."""
    rows = packed_rows(start_m, M, N, acc.shape[0], tl.cast(M, tl.int64) * EARLIER)
    store_tile(acc, rows, start_n, 0, N, N % BLOCK_N == 0, ptrs, None, 0.0)


@triton.jit(do_not_specialize=["M"])
def shared_kernel(
    x_ptr: tl.tensor,
    M: tl.tensor,
    w0_ptr: tl.tensor,
    ptrs0: Pointers,
    N0: tl.constexpr,
    w1_ptr: tl.tensor,
    ptrs1: Pointers,
    N1: tl.constexpr,
    w2_ptr: tl.tensor,
    ptrs2: Pointers,
    N2: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    END0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    END1: tl.constexpr = END0 + (N1 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    start_m, start_n = tile_corner(tl.program_id(0), M, END1 + N2, BLOCK_M, BLOCK_N, GROUP_M)
    # One loop serves all three. A loop in each branch would have shared memory of its own.
    w_rows, in_n = row_pointers(w0_ptr, start_n, N0, K, BLOCK_N)
    if start_n >= END0:
        w_rows, in_n = row_pointers(w1_ptr, start_n - END0, N1, K, BLOCK_N)
    if N2 > 0:
        if start_n >= END1:
            w_rows, in_n = row_pointers(w2_ptr, start_n - END1, N2, K, BLOCK_N)
    x_rows, in_m = row_pointers(x_ptr, start_m, M, K, BLOCK_M)
    acc = accumulate(x_rows, in_m, w_rows, in_n, 0, K, BLOCK_K, 1)
    if start_n < END0:
        _store(acc, ptrs0, start_m, start_n, M, 0, N0, BLOCK_N)
    elif start_n < END1:
        _store(acc, ptrs1, start_m, start_n - END0, M, N0, N1, BLOCK_N)
    elif N2 > 0:
        _store(acc, ptrs2, start_m, start_n - END1, M, N0 + N1, N2, BLOCK_N)


def shared(
    x: Tensor,
    weights: Sequence[Tensor],
    epilogues: Sequence[Epilogue],
    config: MatmulConfig | None = None,
    runner: launch.Runner = launch.RUNNER,
) -> Tensor:
    """`reference.shared`, for two or three weights, no activation, and operands that are not empty."""
    x, weights = aligned(x), [aligned(weight) for weight in weights]
    (m, k), widths, device = x.shape, [len(weight) for weight in weights], x.device
    gpu = launch.gpu_of(device)
    if config is None:
        key, by_rule = keys.shared_key(gpu, m, widths, k, epilogues[0]), rules.shared_config(gpu, m, sum(widths), k)
        return launch.tuned(gpu, key, by_rule, lambda chosen: shared(x, weights, epilogues, chosen, runner))
    out = runner.empty((m * sum(widths),), epilogues[0].out_dtype, device)
    parts = [(own, arguments(out, epilogue)[0], len(own)) for own, epilogue in zip(weights, epilogues, strict=True)]
    runner.launch(
        shared_kernel,
        (cdiv(m, config.block_m) * sum(cdiv(n, config.block_n) for n in widths),),
        device,
        *(x, m, *(value for part in parts for value in part), *(None, None, 0) * (MOST_SHARED - len(parts))),
        *(k, config.block_m, config.block_n, config.block_k, config.group_m),
        **launch_options(config, gpu),
    )
    return out
