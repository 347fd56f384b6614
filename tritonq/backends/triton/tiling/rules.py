"""Launch configurations by rule, from the problem and the GPU's SM count and shared memory.

No rule picks a variant in `RISKY`. Only a tuning table does, whose entries have passed and won on that GPU.
"""

import functools

from tritonq.backends.triton.tiling.configs import (
    DECODE_ROWS,
    RESERVED_MEMORY,
    SPLIT_ROWS,
    MatmulConfig,
    QuantizeConfig,
)
from tritonq.backends.triton.tiling.gpu import INTERPRETER, Gpu
from tritonq.core.config import BLOCK, cdiv, next_power_of_2
from tritonq.core.errors import BackendError

#: The widest row that 16 warps hold in registers, at 64 values a thread.
RESIDENT_WIDTH = 32_768

#: Adding up a split K takes three trips to L2, about as long as one SM takes to stream this many bytes.
_SPLIT_COST = 96 * 1024

#: `wave_cost` is no more exact than this, so a smaller tile or a split must promise more to be chosen.
_COST_ERROR = 1.1

MOST_SHARES = 256

# The tiles for many rows, as (rows, columns, depth, warps, stages). They follow the winners in the int8 tunings that
# GemLite ships for the A100 and A6000, the RTX 4090 and L40S, and the H100. Later cards take the most similar set.
_AMPERE = ((128, 128, 64, 4, 4), (64, 128, 128, 4, 4), (64, 64, 128, 4, 4), (64, 32, 128, 4, 4))
_ADA = ((256, 128, 64, 8, 4), *_AMPERE[:2], (64, 64, 256, 4, 3), (64, 32, 256, 4, 3))
_HOPPER = ((128, 256, 128, 8, 4), (128, 128, 128, 8, 4), *((64, columns, 256, 4, 4) for columns in (128, 64, 32)))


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
    if m <= DECODE_ROWS:
        return _decode(gpu, m, n, k)
    is_tight = gpu.arch // 10 == 10 and not gpu.mma_reads_shared_memory  # there a residual makes the largest tile spill
    tiles = _light_tiles(gpu) if is_tight else _tiles(gpu)
    config = _grouped(gpu, tiles, m, n, k)
    if m <= SPLIT_ROWS and programs(config, m, n) < gpu.sm_count:
        return _grouped(gpu, [*tiles, *(part for tile in tiles for part in splits(tile, k))], m, n, k)
    return config


@functools.lru_cache(maxsize=4096)
def experts_config(gpu: Gpu, slots: int, experts: int, n: int, k: int) -> MatmulConfig:
    """The experts that get a slot count as one wide layer, with the rows of an average one."""
    width = n * min(slots, experts)
    if slots <= DECODE_ROWS:
        return matmul_config(gpu, slots, width, k)._replace(split_k=1)
    # Routing is uneven, and a second tile would read an expert's weights again, so there is room for twice the mean.
    return batched_config(gpu, 1, cdiv(2 * slots, experts), width, k)


@functools.lru_cache(maxsize=4096)
def batched_config(gpu: Gpu, batch: int, m: int, n: int, k: int) -> MatmulConfig:
    """For `batch` products in one launch, each with tiles of its own: a bmm, or the groups of a convolution."""
    if gpu == INTERPRETER or m <= DECODE_ROWS:
        config = matmul_config(gpu, m, n * batch, k)
    else:
        config = _grouped(gpu, _light_tiles(gpu), m, n, k, batch)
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
    stages = 5 if gpu.mma_reads_shared_memory and block_m == 64 else 4
    return _fit(MatmulConfig("decode", block_m, block_n, block_k, 4, stages, split_k), gpu, gpu.shared_memory)


def _tiles(gpu: Gpu) -> list[MatmulConfig]:
    family = _HOPPER if gpu.mma_reads_shared_memory else _ADA if gpu.arch == 89 or gpu.arch >= 120 else _AMPERE
    return [MatmulConfig("grouped", *tile) for tile in family]


def _light_tiles(gpu: Gpu) -> list[MatmulConfig]:
    """With at most 64 accumulators in a thread, for the kernels that need their registers for addresses."""
    return [tile._replace(num_warps=tile.block_m // 16) for tile in _tiles(gpu) if tile.area <= 128 * 128]


def _grouped(gpu: Gpu, tiles: list[MatmulConfig], m: int, n: int, k: int, batch: int = 1) -> MatmulConfig:
    """The first of `tiles` that ends about as soon as any, cut down to the problem and to the shared memory."""
    tiles = [tile._replace(block_n=min(tile.block_n, max(next_power_of_2(n), 32))) for tile in tiles]
    costs = {tile: wave_cost(gpu, tile, m, n, k, batch) for tile in tiles}
    best = next(tile for tile in tiles if costs[tile] <= _COST_ERROR * min(costs.values()))
    # Triton waits for each int8 wgmma before it issues the next loads; it overlaps the two only for fp32 accumulators.
    # So on Hopper two programs share an SM, and one multiplies while the other loads. Two 128x256 tiles do not fit.
    paired = gpu.arch == 90 and best.area <= 128 * 128 and batch * programs(best, m, n) > gpu.sm_count
    return _fit(best._replace(block_k=_depth(best.block_k, k)), gpu, gpu.shared_memory // (2 if paired else 1))


def splits(tile: MatmulConfig, k: int) -> list[MatmulConfig]:
    """`tile` with K in parts of four steps or more. A thread that adds up more than 64 sums would spill."""
    most = min(k // (4 * tile.block_k), 8) if tile.area <= 64 * 128 else 1
    return [tile._replace(split_k=parts) for parts in range(2, most + 1)]


def programs(tile: MatmulConfig, m: int, n: int) -> int:
    return cdiv(m, tile.block_m) * cdiv(n, tile.block_n) * tile.split_k


def wave_cost(gpu: Gpu, tile: MatmulConfig, m: int, n: int, k: int, batch: int = 1) -> float:
    """When the busiest SM finishes, as the bytes that it could read from L2 in that time.

    A tile waits for its operands or for the tensor cores. The longer wait hides most of the shorter one.
    """
    products_per_byte = 100 if gpu.mma_reads_shared_memory else 50  # an SM's multiply rate over its L2 bandwidth
    shorter, longer = sorted((tile.block_m + tile.block_n, tile.area / products_per_byte))
    waves = cdiv(batch * programs(tile, m, n), gpu.sm_count)
    adding_up = _SPLIT_COST + 4 * tile.area * tile.split_k if tile.split_k > 1 else 0
    return waves * (longer + shorter / 4) * k / tile.split_k + adding_up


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
