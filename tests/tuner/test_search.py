import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonq import TritonqError
from tritonq.backends.triton.tiling import keys, rules
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.tuner import candidates
from tritonq.tuner.search import search
from tritonq.tuning_problems import LayerProblem

A100, H100 = KNOWN_GPUS[80], KNOWN_GPUS[90]
LAYER = LayerProblem(torch.device("cpu"), torch.bfloat16, 4096, 4096)
KEY, DEFAULT = LAYER.matmul_key(H100, 4096), rules.matmul_config(H100, 4096, 4096, 4096)


def timed_by(clock):
    return lambda configs: {config: time for config in configs if (time := clock(config)) is not None}


def test_every_length_falls_in_a_few_keys_and_a_few_kernels():
    lengths = range(1, 8193)
    assert len({key(H100, m) for m in lengths for key in (LAYER.matmul_key, LAYER.quantize_key)}) == 16
    assert len({key(H100, m) for m in lengths[:512] for key in (LAYER.matmul_key, LAYER.quantize_key)}) == 10
    assert len({rules.matmul_config(H100, m, 4096, 4096) for m in lengths}) <= 12
    assert all(keys.bucket(op, m) >= m for op, edges in keys.BUCKETS.items() for m in lengths[: edges[-1]])
    assert keys.bucket("matmul", 10**6) == 8192


def test_it_walks_from_the_best_tile_to_a_pipeline_that_the_first_round_lacks():
    target = DEFAULT._replace(variant="persistent", block_n=256, num_stages=3, block_k=128)
    assert target not in candidates.first_round(H100, KEY)
    entry = search(H100, KEY, DEFAULT, timed_by(lambda config: 10 + sum(map(lambda a, b: a != b, config, target))))
    assert (entry.config, entry.best_us, entry.default_us) == (target, 10, 12)


def test_noise_does_not_unseat_the_default():
    entry = search(H100, KEY, DEFAULT, timed_by(lambda config: 100 if config == DEFAULT else 99.5))
    assert (entry.config, entry.best_us) == (DEFAULT, 100)


def test_one_lucky_sample_does_not_win():
    lucky, steady = [config for config in candidates.first_round(H100, KEY) if config != DEFAULT][:2]
    samples = iter([1, 100])
    clock = timed_by(lambda config: next(samples) if config == lucky else 50 if config == steady else 100)
    assert search(H100, KEY, DEFAULT, clock).config == steady


def test_a_broken_default_is_an_error():
    with pytest.raises(TritonqError, match="fault in tritonq"):
        search(H100, KEY, DEFAULT, timed_by(lambda config: None if config == DEFAULT else 1))


@settings(max_examples=150)
@given(
    gpu=st.sampled_from(list(KNOWN_GPUS.values())),
    m=st.sampled_from(keys.BUCKETS["matmul"]),
    n=st.integers(1, 130_000),
    k=st.integers(1, 60_000),
)
def test_candidates_are_few_and_a_table_would_accept_each(gpu, m, n, k):
    layer = LAYER._replace(n=n, k=k)
    for key in layer.launches(gpu, m):
        first = candidates.first_round(gpu, key)
        assert 1 <= len(first) <= 40
        by_rule = rules.matmul_config(gpu, key.m, n, key.k) if key.n else rules.quantize_config(gpu, key.m, layer.width)
        for config in (by_rule, *first, *candidates.neighbours(gpu, key, first[0])):
            assert config.is_well_formed()
            assert config.fits(gpu, key.m, key.k)
            assert gpu.has_tma or config[0] != "persistent"
            assert gpu.arch == 90 or config[0] not in ("overlapped", "specialized")


def test_pruning_by_waves_drops_tiles_that_leave_sms_idle():
    key = LAYER.matmul_key(H100, 128)

    def fewest_programs(configs):
        return min(math.ceil(128 / config.block_m) * 4096 // config.block_n * config.split_k for config in configs)

    assert fewest_programs(candidates.first_round(H100, key, exhaustive=True)) == 16
    assert fewest_programs(candidates.first_round(H100, key)) >= 64


def test_the_tuner_can_split_k_up_to_256_rows():
    def parts(m):
        return {config.split_k for config in candidates.first_round(A100, LAYER.matmul_key(A100, m))}

    assert min(max(parts(128)), max(parts(256))) > 1
    assert parts(384) == {1}


def test_on_an_h100_two_square_tiles_to_an_sm_race_the_wide_one():
    square = DEFAULT._replace(block_n=128, num_stages=3)
    assert 2 * square.shared_memory(H100) < H100.shared_memory
    assert square in candidates.first_round(H100, KEY)
