"""Matmuls for sm_90 in Gluon, Triton's lower-level language, whose int8 wgmma overlaps from one K step to the next.

Plain Triton waits for each int8 wgmma before it goes on. Here the next one is issued before that wait.

overlapped    a program per tile, whose own threads copy the operands
specialized   a program per SM: one warp loads by TMA, running ahead into the next tile, and the others multiply

Waiting for a wgmma holds up one warp group only, so a barrier comes before any buffer is filled again.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.epilogue import Pointers, Rows, arguments, finish
from tritonq.backends.triton.kernels.tiles import launch_options, rolled, tile_corner
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue, cdiv

# Later versions renamed these three.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_tma_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Each warp group has whole rows. An instruction that is 256 wide would abort the compiler."""
    LAYOUT: tl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, BLOCK_N if BLOCK_N < 128 else 128, 32]
    )
    return hopper.warpgroup_mma_init(gl.zeros((BLOCK_M, BLOCK_N), tl.int32, LAYOUT))


@gluon.jit
def _multiply(acc: tl.tensor, x_ring: tl.tensor, w_ring: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return hopper.warpgroup_mma(x_ring.index(slot), w_ring.index(slot).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _wait_for_the_step_before(acc: tl.tensor) -> tl.tensor:
    return hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(acc,)))


@gluon.jit
def _store(
    acc: tl.tensor,
    start_m: tl.tensor,
    start_n: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    EVEN: tl.constexpr,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
) -> None:
    """`store_tile`, with the layouts that Gluon wants spelled out."""
    HEIGHT: tl.constexpr = acc.shape[0]
    WIDTH: tl.constexpr = acc.shape[1]
    if WIDTH > (64 if ptrs.weight_sum is None and ptrs.x_sum is None and ptrs.residual is None else 32):
        left, right = gl.split(gl.permute(gl.reshape(acc, (HEIGHT, 2, WIDTH // 2)), (0, 2, 1)))
        _store(left, start_m, start_n, M, N, EVEN, ptrs, ACTIVATION, PARAM)
        _store(right, start_m, start_n + WIDTH // 2, M, N, EVEN, ptrs, ACTIVATION, PARAM)
    else:
        offs_m = start_m + gl.arange(0, HEIGHT, gl.SliceLayout(1, acc.type.layout))
        offs_n = start_n + gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))
        rows = Rows(offs_m.to(tl.int64) * N, offs_m, offs_m, offs_m < M)
        out = finish(acc, rows, offs_n, (offs_n < N) | EVEN, offs_n, N, ptrs, ACTIVATION, PARAM)

        ADJACENT: tl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [gl.num_warps(), 1], [1, 0])
        out_m = start_m + gl.arange(0, HEIGHT, gl.SliceLayout(1, ADJACENT))[:, None]
        out_n = start_n + gl.arange(0, WIDTH, gl.SliceLayout(0, ADJACENT))[None, :]
        inside = (out_m < M) & ((out_n < N) | EVEN)
        gl.store(ptrs.out + out_m.to(tl.int64) * N + out_n, gl.convert_layout(out, ADJACENT), inside)


@gluon.jit
def _copy_rows(
    ring: tl.tensor, step: tl.tensor, ptr: tl.tensor, start: tl.tensor, count: tl.tensor, K: tl.constexpr
) -> None:
    """Start copying a K step of the rows from `start` on, of a matrix [count, K]. What lies outside it becomes 0."""
    DEPTH: tl.constexpr = ring.shape[2]
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 16], [512 // DEPTH, DEPTH // 16], [gl.num_warps(), 1], [1, 0])
    rows = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    offs_k = gl.arange(0, DEPTH, gl.SliceLayout(0, LAYOUT))[None, :]
    sources = ptr + (start.to(tl.int64) * K + step * DEPTH) + (rows * K + offs_k)
    _copy(ring.index(step % ring.shape[0]), sources, (rows < count - start) & (offs_k < K - step * DEPTH))


@gluon.jit(do_not_specialize=["M"])
def overlapped_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    AHEAD: tl.constexpr = STAGES - 2  # two buffers are being multiplied
    SWIZZLED: tl.constexpr = gl.NVMMASharedLayout(BLOCK_K if BLOCK_K < 128 else 128, 8, rank=2)
    start_m, start_n = tile_corner(gl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M)
    x_ring = gl.allocate_shared_memory(tl.int8, [STAGES, BLOCK_M, BLOCK_K], SWIZZLED)
    w_ring = gl.allocate_shared_memory(tl.int8, [STAGES, BLOCK_N, BLOCK_K], SWIZZLED)
    for first in gl.static_range(AHEAD):
        _copy_rows(x_ring, first, x_ptr, start_m, M, K)
        _copy_rows(w_ring, first, w_ptr, start_n, N, K)
        async_copy.commit_group()

    acc = _zeros(BLOCK_M, BLOCK_N)
    for step in range(rolled((K + BLOCK_K - 1) // BLOCK_K)):
        async_copy.wait_group(AHEAD - 1)
        hopper.fence_async_shared()
        _barrier()  # every thread's copies for this step have landed, and every warp group is done with step - 2
        acc = _multiply(acc, x_ring, w_ring, step % STAGES)
        _copy_rows(x_ring, step + AHEAD, x_ptr, start_m, M, K)
        _copy_rows(w_ring, step + AHEAD, w_ptr, start_n, N, K)
        async_copy.commit_group()
        acc = _wait_for_the_step_before(acc)
    sums = hopper.warpgroup_mma_wait(0, deps=(acc,))
    async_copy.wait_group(0)
    _barrier()
    x_ring._keep_alive()  # from here on the epilogue may have their memory
    w_ring._keep_alive()
    _store(sums, start_m, start_n, M, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)


@gluon.jit
def _load_tiles(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    x_ring: tl.tensor,
    w_ring: tl.tensor,
    filled: tl.tensor,
    emptied: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = x_ring.shape[0]
    BLOCK_M: tl.constexpr = x_ring.shape[1]
    BLOCK_N: tl.constexpr = w_ring.shape[1]
    BLOCK_K: tl.constexpr = w_ring.shape[2]
    step = 0
    for tile in range(gl.program_id(0), tl.cdiv(M, BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N), gl.num_programs(0)):
        start_m, start_n = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        for k in range(0, K, BLOCK_K):  # TMA fills what lies outside a matrix with zeros
            slot = step % STAGES
            mbarrier.wait(emptied.index(slot), (step // STAGES + 1) % 2)  # a new barrier counts as past phase 1
            mbarrier.expect(filled.index(slot), (BLOCK_M + BLOCK_N) * BLOCK_K)
            _tma_copy(x_desc, [start_m, k], filled.index(slot), x_ring.index(slot))
            _tma_copy(w_desc, [start_n, k], filled.index(slot), w_ring.index(slot))
            step += 1


@gluon.jit
def _multiply_tiles(
    x_ring: tl.tensor,
    w_ring: tl.tensor,
    filled: tl.tensor,
    emptied: tl.tensor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = x_ring.shape[0]
    BLOCK_M: tl.constexpr = x_ring.shape[1]
    BLOCK_N: tl.constexpr = w_ring.shape[1]
    step = 0
    for tile in range(gl.program_id(0), tl.cdiv(M, BLOCK_M) * ((N + BLOCK_N - 1) // BLOCK_N), gl.num_programs(0)):
        acc = _zeros(BLOCK_M, BLOCK_N)
        for k in range(0, rolled(K), w_ring.shape[2]):
            mbarrier.wait(filled.index(step % STAGES), step // STAGES % 2)
            acc = _wait_for_the_step_before(_multiply(acc, x_ring, w_ring, step % STAGES))
            _barrier()  # one thread arrives for all warp groups
            mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES), pred=k > 0)
            step += 1
        sums = hopper.warpgroup_mma_wait(0, deps=(acc,))
        _barrier()
        mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES))
        start_m, start_n = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        _store(sums, start_m, start_n, M, N, N % BLOCK_N == 0, ptrs, ACTIVATION, PARAM)


@gluon.jit(do_not_specialize=["M"])
def specialized_kernel(
    x_desc: tl.tensor_descriptor,
    w_desc: tl.tensor_descriptor,
    M: tl.tensor,
    ptrs: Pointers,
    ACTIVATION: tl.constexpr,
    PARAM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    x_ring = gl.allocate_shared_memory(tl.int8, [STAGES, BLOCK_M, BLOCK_K], x_desc.layout)
    w_ring = gl.allocate_shared_memory(tl.int8, [STAGES, BLOCK_N, BLOCK_K], w_desc.layout)
    filled = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(tl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply_tiles, (x_ring, w_ring, filled, emptied, M, ptrs, ACTIVATION, PARAM, N, K, GROUP_M)),
            (_load_tiles, (x_desc, w_desc, x_ring, w_ring, filled, emptied, M, N, K, GROUP_M)),
        ],
        [1],  # the loader's warps
        [40],  # and the registers of each of its threads
    )


def matmul(x: Tensor, weight: Tensor, epilogue: Epilogue, config: MatmulConfig, runner: launch.Runner) -> Tensor:
    """For aligned operands."""
    (m, k), n, device = x.shape, len(weight), x.device
    gpu, out = launch.gpu_of(device), runner.empty((m, n), epilogue.out_dtype, device)
    tile = (config.block_m, config.block_n, config.block_k)
    rest = (m, *arguments(out, epilogue), n, k, *tile, config.group_m, config.num_stages)
    tiles, options = cdiv(m, config.block_m) * cdiv(n, config.block_n), launch_options(config, gpu)
    if config.variant == "overlapped":
        runner.launch(overlapped_kernel, (tiles,), device, x, weight, *rest, **options)
    else:
        layout = gl.NVMMASharedLayout(min(config.block_k, 128), 8, rank=2)
        x_desc = TensorDescriptor(x, [m, k], [k, 1], [config.block_m, config.block_k], layout)
        w_desc = TensorDescriptor(weight, [n, k], [k, 1], [config.block_n, config.block_k], layout)
        runner.launch(specialized_kernel, (min(tiles, gpu.sm_count),), device, x_desc, w_desc, *rest, **options)
    return out
