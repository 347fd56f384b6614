"""The configurations worth timing.

A search first tries each tile that survives pruning with one or two sensible pipelines, and then the neighbours of the
winner. The exhaustive space, which is the yardstick for that, drops only what cannot launch or would spill.
"""

import itertools
from collections.abc import Iterable, Iterator

from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import (
    DECODE_ROWS,
    GLUON,
    ONE_TO_AN_SM,
    RISKY,
    SPLIT_ROWS,
    Config,
    MatmulConfig,
    QuantizeConfig,
)
from tritonq.backends.triton.tiling.gpu import Gpu
from tritonq.backends.triton.tiling.keys import Key
from tritonq.core.config import cdiv, next_power_of_2

_BLOCK_KS = (64, 128, 256, 512)
_STAGES = (2, 3, 4, 5, 6)

#: A tile is timed if the wave model puts it within this factor of the best one.
_WAVE_SLACK = 1.3


def first_round(gpu: Gpu, key: Key, exhaustive: bool = False) -> list[Config]:
    if key.op == "quantize":
        return _fitting(gpu, key, _quantize_space(key))
    if key.op == "linear":
        return _fitting(gpu, key, _one_launch_space(gpu, key, exhaustive))
    if key.op == "experts":
        return _fitting(gpu, key, _experts_space(gpu, key, exhaustive))
    if key.op in ("bmm", "conv"):
        return _fitting(gpu, key, _batched_space(gpu, key, exhaustive))
    tiles = list(_decode_tiles(key) if key.m <= DECODE_ROWS else _many_row_tiles(gpu, key))
    if exhaustive:
        space = itertools.product(tiles, _BLOCK_KS, _STAGES)
        return _fitting(gpu, key, (tile._replace(block_k=depth, num_stages=stages) for tile, depth, stages in space))
    tiles = _prune_decode(gpu, key, tiles) if key.m <= DECODE_ROWS else _prune_many_rows(gpu, key, tiles)
    return _fitting(gpu, key, (config for tile in tiles for config in _pipelines(gpu, key, tile)))


def neighbours(gpu: Gpu, key: Key, config: Config) -> list[Config]:
    """`config` with its pipeline or its tile order changed by one step."""
    if not isinstance(config, MatmulConfig) or (key.op == "linear" and config.variant != "quantizing"):
        return []
    steps = [config._replace(num_stages=config.num_stages + change) for change in (-1, 1, 2)]
    steps += [
        config._replace(block_k=config.block_k // 2, num_stages=config.num_stages + 1),
        config._replace(block_k=config.block_k * 2, num_stages=config.num_stages - 1),
    ]
    if cdiv(key.m, config.block_m) > config.group_m:
        steps.append(config._replace(group_m=2 * config.group_m))
    return _fitting(gpu, key, (step for step in steps if step.block_k in _BLOCK_KS and step.num_stages in _STAGES))


def _fitting(gpu: Gpu, key: Key, configs: Iterable[Config]) -> list[Config]:
    """Without repeats, blocks longer than K, and what does not fit the shared memory or the registers."""
    longest = max(next_power_of_2(key.k), 64)
    return [config for config in dict.fromkeys(configs) if config.block_k <= longest and config.fits(gpu, key.m, key.k)]


def _quantize_space(key: Key) -> Iterator[QuantizeConfig]:
    row = max(next_power_of_2(key.k), 64)
    for warps, per_thread in itertools.product((2, 4, 8, 16), (8, 16)):
        tile = 32 * warps * per_thread
        yield QuantizeConfig(max(tile // row, 1), min(tile, row), warps)
    if key.k > 8192:  # a second read from L2 may cost less than the occupancy that a resident row takes
        yield from (QuantizeConfig(1, 512 * warps, warps, resident=False) for warps in (4, 8))


def _simple(gpu: Gpu, key: Key, exhaustive: bool) -> Iterator[MatmulConfig]:
    """A plain matmul's candidates that every product can take: one program to a tile, over all of K."""
    for config in first_round(gpu, key._replace(op="matmul"), exhaustive):
        if isinstance(config, MatmulConfig) and config.split_k == 1 and config.variant not in RISKY:
            yield config


def _one_launch_space(gpu: Gpu, key: Key, exhaustive: bool) -> Iterator[Config]:
    """The decode kernel's candidates. A long row gets twice the warps, so that they can hold it in registers."""
    for config in first_round(gpu, key._replace(op="matmul"), exhaustive):
        assert isinstance(config, MatmulConfig)
        yield config._replace(variant="quantizing", num_warps=4 if rules.one_row_config(key.k, 4).resident else 8)


def _experts_space(gpu: Gpu, key: Key, exhaustive: bool) -> Iterator[Config]:
    """The candidates for the dense layer that the rule likens the experts to, at the mean rows of one and at twice."""
    count = key.detail("experts")
    few = key.m <= DECODE_ROWS
    for rows in (key.m,) if few else (cdiv(key.m, count), cdiv(2 * key.m, count)):
        dense = key._replace(m=max(next_power_of_2(rows), 16), n=key.n * min(key.m, count))
        yield from (config if few else config._replace(variant="grouped") for config in _simple(gpu, dense, exhaustive))


def _batched_space(gpu: Gpu, key: Key, exhaustive: bool) -> Iterator[Config]:
    """The candidates for one product with all their rows, each also at a depth that wastes none of a ragged K."""
    batch, few = key.detail("batch" if key.op == "bmm" else "groups"), key.m <= DECODE_ROWS
    for config in _simple(gpu, key._replace(n=key.n * batch) if few else key._replace(m=key.m * batch), exhaustive):
        config = config._replace(variant="grouped", block_n=min(config.block_n, max(next_power_of_2(key.n), 16)))
        yield config
        if 64 <= (even := key.k & -key.k) < config.block_k:
            yield config._replace(block_k=even, num_stages=config.num_stages + 1)


def _decode_tiles(key: Key) -> Iterator[MatmulConfig]:
    for block_n, split_k in itertools.product((16, 32, 64, 128), (1, 2, 4, 8)):
        yield MatmulConfig("decode", key.m, block_n, 512 if block_n <= 32 else 256, 4, 4, split_k)


def _many_row_tiles(gpu: Gpu, key: Key) -> Iterator[MatmulConfig]:
    for block_m, block_n, warps in itertools.product((64, 128, 256), (32, 64, 128, 256), (4, 8)):
        if 16 <= (accumulators := block_m * block_n // (32 * warps)) <= 128:  # in each thread
            tile = MatmulConfig("grouped", block_m, block_n, 256 if gpu.mma_reads_shared_memory else 128, warps, 4)
            yield from (tile, tile._replace(variant="persistent")) if gpu.has_tma else (tile,)
            if key.m <= SPLIT_ROWS and rules.programs(tile, key.m, key.n) < 2 * gpu.sm_count:
                parts = rules.splits(tile, key.k)
                yield from sorted(parts, key=lambda part: rules.wave_cost(gpu, part, key.m, key.n, key.k))[:2]
            if gpu.has_gluon_wgmma and accumulators >= 64:  # smaller tiles wait for memory, not for the tensor cores
                yield from (tile._replace(variant=variant, block_k=128, num_stages=6) for variant in GLUON)


def _prune_decode(gpu: Gpu, key: Key, tiles: list[MatmulConfig]) -> list[MatmulConfig]:
    """Keep the tiles that give the SMs from half a program to four each, and split K only to fill idle SMs."""

    def programs(tile: MatmulConfig) -> float:
        return rules.programs(tile, key.m, key.n) / gpu.sm_count

    useful = [tile for tile in tiles if tile.split_k == 1 or (programs(tile) <= 1.1 and key.k >= 1024 * tile.split_k)]
    fewest = min(0.45, max(map(programs, useful)))
    return [tile for tile in useful if fewest <= programs(tile) <= 4 or (tile.block_n == 128 and programs(tile) > 4)]


def _prune_many_rows(gpu: Gpu, key: Key, tiles: list[MatmulConfig]) -> list[MatmulConfig]:
    """Keep the tiles whose waves end soon enough, with one warp group for each 64 rows at the most."""
    costs = {tile: rules.wave_cost(gpu, tile, key.m, key.n, key.k) for tile in tiles}
    limit = _WAVE_SLACK * min(costs.values())
    return [tile for tile in tiles if costs[tile] <= limit and 16 * tile.num_warps <= tile.block_m]


def _pipelines(gpu: Gpu, key: Key, tile: MatmulConfig) -> Iterator[MatmulConfig]:
    """The deepest pipeline for a program alone on its SM and, if there are programs to spare, for two."""
    tile = tile._replace(block_k=max(min(tile.block_k, next_power_of_2(key.k)), 64))
    crowded = tile.variant not in ONE_TO_AN_SM and rules.programs(tile, key.m, key.n) > gpu.sm_count
    for memory in (gpu.shared_memory, gpu.shared_memory // 2) if crowded else (gpu.shared_memory,):
        if (config := rules.deepest_pipeline(tile, gpu, memory)) is not None and config.block_k >= 64:
            yield config
