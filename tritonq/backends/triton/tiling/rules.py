"""Launch configurations by rule, from the problem and the GPU's SM count and shared memory.

No rule picks a variant in `RISKY`. Only a tuning table does, whose entries have passed and won on that GPU.
"""

import functools

from tritonq.backends.triton.tiling.configs import DECODE_ROWS, RESERVED_MEMORY, MatmulConfig, QuantizeConfig
from tritonq.backends.triton.tiling.gpu import INTERPRETER, Gpu
from tritonq.core.config import BLOCK, cdiv, next_power_of_2
from tritonq.core.errors import BackendError

#: The widest row that 16 warps hold in registers, at 64 values a thread.
RESIDENT_WIDTH = 32_768

#: Adding up a split K takes three trips to L2, about as long as one SM takes to stream this many bytes.
_SPLIT_COST = 96 * 1024

MOST_SHARES = 256

_TILES = ((128, 256), (128, 128), (64, 128), (64, 64), (64, 32))


@functools.lru_cache(maxsize=4096)
def quantize_config(gpu: Gpu, m: int, width: int) -> QuantizeConfig:
    """One chunk gives each thread 8 values, a 16-byte load of 16-bit input."""
    row = max(next_power_of_2(width), BLOCK)
    if gpu == INTERPRETER:
        return QuantizeConfig(min(next_power_of_2(m), 64), min(row, 4096), 16)
    if width > RESIDENT_WIDTH:
        return QuantizeConfig(1, 4096, 16, resident=False)
    if m <= DECODE_ROWS:  # the SMs are idle and latency counts: spread each row as thin as it goes
        warps = min(max(row // 256, 1), 16)
        return QuantizeConfig(1, min(row, 256 * warps), warps)
    if row < 1024:  # short rows share a program
        return QuantizeConfig(1024 // min(row, 256), min(row, 256), 4)
    warps = min(max(row // 2048, 4), 16)
    return QuantizeConfig(1, 256 * warps, warps)


def one_row_config(width: int, warps: int) -> QuantizeConfig:
    """For a matmul's program that quantizes a row itself."""
    return QuantizeConfig(1, min(max(next_power_of_2(width), BLOCK), 256 * warps), warps, width <= 64 * 32 * warps)


@functools.lru_cache(maxsize=4096)
def matmul_config(gpu: Gpu, m: int, n: int, k: int) -> MatmulConfig:
    if gpu == INTERPRETER:
        block_m, block_n = min(next_power_of_2(m), 128), min(next_power_of_2(n), 256)
        return MatmulConfig("decode" if m <= DECODE_ROWS else "grouped", block_m, block_n, _depth(256, k), 8, 2)
    return _decode(gpu, m, n, k) if m <= DECODE_ROWS else _grouped(gpu, m, n, k)


@functools.lru_cache(maxsize=4096)
def experts_config(gpu: Gpu, slots: int, experts: int, n: int, k: int) -> MatmulConfig:
    """The experts that get a slot count as one wide layer, with the rows of an average one."""
    width = n * min(slots, experts)
    if slots <= DECODE_ROWS:
        return matmul_config(gpu, slots, width, k)._replace(split_k=1)
    # Routing is uneven, and a second tile would read an expert's weights again, so there is room for twice the mean.
    return matmul_config(gpu, cdiv(2 * slots, experts), width, k)._replace(variant="grouped", split_k=1)


@functools.lru_cache(maxsize=4096)
def batched_config(gpu: Gpu, batch: int, m: int, n: int, k: int) -> MatmulConfig:
    """For `batch` products in one launch, each with tiles of its own: a bmm, or the groups of a convolution."""
    if gpu == INTERPRETER or m <= DECODE_ROWS:
        config = matmul_config(gpu, m, n * batch, k)
    else:
        config = _grouped(gpu, m, n, k, batch)
    return config._replace(variant="grouped", split_k=1, block_n=min(config.block_n, max(next_power_of_2(n), 16)))


@functools.lru_cache(maxsize=4096)
def conv_config(
    gpu: Gpu, groups: int, m: int, n: int, k: int, channels_last: bool, has_residual: bool = False
) -> MatmulConfig:
    config = batched_config(gpu, groups, m, n, k)
    if (channels_last and not has_residual) or gpu == INTERPRETER:
        return config
    # On Triton 3.6 a wider tile spills, if it is transposed to NCHW as it is stored or has a residual to load.
    if gpu.arch == 100 and has_residual and channels_last:  # and there, on Triton 3.9, so does a taller one
        config = config._replace(block_m=min(config.block_m, 64))
    return config._replace(block_n=min(config.block_n, 64), num_warps=min(config.num_warps, 4))


def _decode(gpu: Gpu, m: int, n: int, k: int) -> MatmulConfig:
    """The widest tile that still gives nearly every SM a program, and about 16 KB of weights to a stage."""
    block_m = max(next_power_of_2(m), 16)
    narrowest = 16 if block_m == 16 else 32  # each program reads all of x, which must not outweigh its weights
    block_n = next((width for width in (64, 32) if cdiv(n, width) >= 0.9 * gpu.sm_count), narrowest)
    block_k = _depth(512 if block_m + block_n <= 48 else 256, k)
    split_k = min(1 << max((gpu.sm_count // cdiv(n, block_n)).bit_length() - 1, 0), 8)
    if block_n * (k - k // split_k) < _SPLIT_COST:
        split_k = 1
    return _fit(MatmulConfig("decode", block_m, block_n, block_k, 4, 4, split_k), gpu, gpu.shared_memory)


def _grouped(gpu: Gpu, m: int, n: int, k: int, batch: int = 1) -> MatmulConfig:
    # Triton waits for each int8 wgmma before it issues the next loads; it overlaps the two only for fp32 accumulators.
    # So on Hopper two programs share an SM, and one multiplies while the other loads. Two 128x256 tiles do not fit.
    paired = gpu.arch == 90
    tiles = [(rows, min(columns, max(next_power_of_2(n), 32))) for rows, columns in (_TILES[1:] if paired else _TILES)]
    block_m, block_n = min(tiles, key=lambda tile: wave_cost(gpu, m, n, tile[0], tile[1], batch))
    memory = gpu.shared_memory
    if paired and batch * cdiv(m, block_m) * cdiv(n, block_n) > gpu.sm_count:
        memory //= 2
    if gpu.mma_reads_shared_memory:
        block_k = 256 if paired or block_m == 64 else 128
    else:
        block_k = 128 if block_m == 64 else 64
    return _fit(MatmulConfig("grouped", block_m, block_n, _depth(block_k, k), block_m // 16, 4), gpu, memory)


def wave_cost(gpu: Gpu, m: int, n: int, block_m: int, block_n: int, batch: int = 1) -> float:
    """When the busiest SM finishes, in arbitrary units. A tile waits for its operands or for the tensor cores."""
    products_per_byte = 100 if gpu.mma_reads_shared_memory else 50  # an SM's multiply rate over its L2 bandwidth
    waves = cdiv(batch * cdiv(m, block_m) * cdiv(n, block_n), gpu.sm_count)
    return waves * max(block_m + block_n, block_m * block_n / products_per_byte)


def _depth(block_k: int, k: int) -> int:
    """`block_k`, or less for a short K. An int8 dot needs 32 at the least."""
    block_k = max(min(block_k, next_power_of_2(k)), 32)
    while block_k > 64 and -k % block_k > k // 8:  # the last step would multiply too much padding
        block_k //= 2
    return block_k


def deepest_pipeline(config: MatmulConfig, gpu: Gpu, memory: int) -> MatmulConfig | None:
    """`config` cut down to `memory` bytes: the deepest K that leaves three stages, and as many stages as then fit."""
    for block_k in (config.block_k >> halvings for halvings in range(config.block_k.bit_length() - 5)):
        for stages in range(config.num_stages, 2, -1):
            smaller = config._replace(block_k=block_k, num_stages=stages)
            if smaller.shared_memory(gpu) <= memory - RESERVED_MEMORY:
                return smaller
    return None


def _fit(config: MatmulConfig, gpu: Gpu, memory: int) -> MatmulConfig:
    if (fitted := deepest_pipeline(config, gpu, memory)) is None:
        raise BackendError(f"{gpu.name} has too little shared memory ({gpu.shared_memory} bytes) for {config}")
    return fitted


def pixels_in_a_tile(gpu: Gpu, planes: int, area: int, block_c: int, per_pixel: bool) -> int:
    """Four warps with 32 values a thread; or with 8, where a program takes all channels and there would be too few."""
    if gpu == INTERPRETER:
        return min(next_power_of_2(area), 1024)
    crowded = not per_pixel or planes * area * block_c >= 4096 * 4 * gpu.sm_count
    return (4096 if crowded else 1024) // block_c


def shares_of_a_plane(gpu: Gpu, planes: int, tiles: int) -> int:
    """The programs that find one plane's maximum. Together they fill the GPU, and each leaves one value to read."""
    return min(cdiv(8 * gpu.sm_count, planes), tiles, MOST_SHARES)


def elements_in_a_tile(gpu: Gpu, count: int) -> int:
    """For kernels from codes to codes: 16 bytes for each thread of four warps."""
    return min(next_power_of_2(count), 65_536) if gpu == INTERPRETER else 2048
