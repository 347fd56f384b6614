"""The matmul for 1 to 64 rows, which is bound by reading the weights. Narrow, deep tiles stream them.

With a `source` of floats, the launch also quantizes. Programs take rows in the order in which they start, and all then
wait until every row is done. Only a program that runs can hold a row, so nobody waits for one that has no SM yet.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels import counters, quantize
from tritonq.backends.triton.kernels.dependent import prefetch, wait_for_inputs
from tritonq.backends.triton.kernels.epilogue import Pointers, arguments, packed_rows
from tritonq.backends.triton.kernels.quantize import Recipe, Source, prefetch_vectors, quantize_rows
from tritonq.backends.triton.kernels.split import scratch, store_sum
from tritonq.backends.triton.kernels.tiles import accumulate, aligned, launch_options, row_pointers, weight_rows
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import MOST_COUNTED, MatmulConfig
from tritonq.core.config import Epilogue, Quantizer, cdiv
from tritonq.core.errors import BackendError

_NO_SOURCE = Source._make([None] * len(Source._fields))


@triton.jit(do_not_specialize=["M"])
def decode_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    source: Source,
    RECIPE: tl.constexpr,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The counters are one for each tile, then the rows that are taken, then those that are done."""
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, split = tl.program_id(0), 0 if SPLIT_K == 1 else tl.program_id(1)
    start_n = tile * BLOCK_N
    if DEPENDENT:
        prefetch(w_ptr, start_n, split, N, K, BLOCK_N)
        if source.x is not None:
            prefetch_vectors(source, RECIPE)
    wait_for_inputs(DEPENDENT)
    if SPLIT_K > 1:
        counters.join(counters_ptr + tile)
    if source.x is not None:
        # Each of the two is counted once for each row, and once more by each program when it has no more use for it.
        taken, done, total = counters_ptr + TILES, counters_ptr + TILES + 1, M + TILES * SPLIT_K
        counters.join(taken)
        counters.join(done)
        row = counters.count(taken, total, "relaxed")
        while row < M:
            quantize_rows(source, x_ptr, ptrs.x_scale, row, M, RECIPE)
            counters.count(done, total, "acq_rel")
            row = counters.count(taken, total, "relaxed")
        counters.wait_for(done, M)

    x_rows, in_m = row_pointers(x_ptr, 0, M, K, BLOCK_M)
    w_rows, in_n = weight_rows(w_ptr, start_n, N, K, BLOCK_N)
    acc = accumulate(x_rows, in_m, w_rows, in_n, split * BLOCK_K, K, BLOCK_K, SPLIT_K)
    rows = packed_rows(0, M, N, BLOCK_M)
    store_sum(acc, partials_ptr, counters_ptr, rows, start_n, N, N % BLOCK_N == 0, SPLIT_K, ptrs, ACTIVATION, PARAM)
    if source.x is not None:
        counters.count(done, total, "relaxed")


def decode(
    x: Tensor,
    weight: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig,
    runner: launch.Runner,
    dependent: bool,
    source: Source = _NO_SOURCE,
    recipe: Recipe | None = None,
) -> Tensor:
    """For aligned operands. With a `source`, the launch itself fills `x` and the epilogue's `x_scale`."""
    (m, k), n, device = x.shape, len(weight), x.device
    tiles, split_k = cdiv(n, config.block_n), config.split_k
    assert m <= config.block_m, "the decode kernel holds all rows in one tile"
    if recipe is not None and m + tiles * split_k > MOST_COUNTED:
        raise BackendError(f"{tiles * split_k} programs are too many to count")
    out = runner.empty((m, n), epilogue.out_dtype, device)
    partials, counts = scratch(tiles, config, runner, device, 0 if recipe is None else 2)
    runner.launch(
        decode_kernel,
        (tiles, split_k),
        device,
        *(x, weight, partials, counts, source, recipe, m, *arguments(out, epilogue), n, k),
        *(config.block_m, config.block_n, config.block_k, split_k, dependent),
        # A fused multiply-add would move codes, as in the quantize kernel.
        **launch_options(config, launch.gpu_of(device)) | {"enable_fp_fusion": recipe is None},
        launch_pdl=dependent,
    )
    return out


def quantize_and_decode(
    x: Tensor,
    quantizer: Quantizer,
    weight: Tensor,
    epilogue: Epilogue,
    config: MatmulConfig,
    runner: launch.Runner = launch.RUNNER,
    dependent: bool = False,
) -> Tensor:
    """`quantize` and `matmul` in one launch. The epilogue's `x_scale` is not read."""
    codes = runner.empty((len(x), quantizer.width), torch.int8, x.device)
    epilogue = epilogue._replace(x_scale=runner.empty((len(x),), torch.float32, x.device))
    source = quantize.arguments(x, quantizer, rules.one_row_config(quantizer.width, config.num_warps))
    return decode(codes, aligned(weight), epilogue, config, runner, dependent, *source)
