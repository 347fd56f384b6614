import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS, Gpu
from tritonq.core.config import cdiv

A100, H100 = KNOWN_GPUS[80], KNOWN_GPUS[90]
RTX_3090, RTX_4090 = Gpu("RTX 3090", 86, 82, 101_376), Gpu("RTX 4090", 89, 128, 101_376)
gpus = st.sampled_from(list(KNOWN_GPUS.values()))
sizes = st.integers(1, 100) | st.integers(1, 130_000)


@settings(max_examples=300)
@given(gpu=gpus, m=sizes, n=sizes, k=sizes)
def test_a_matmul_config_can_always_launch(gpu, m, n, k):
    config = rules.matmul_config(gpu, m, n, k)
    assert config.variant == ("decode" if m <= 64 else "grouped")
    assert config.variant != "decode" or config.block_m >= m
    assert config.shared_memory(gpu) < gpu.shared_memory
    assert config.block_k >= 32
    assert config.is_well_formed()
    assert config.fits(gpu, m, k)


@settings(max_examples=300)
@given(gpu=gpus, m=sizes, width=sizes)
def test_a_quantize_config_keeps_blocks_whole_and_rows_in_registers(gpu, m, width):
    config = rules.quantize_config(gpu, m, width)
    assert config.block_k % 64 == 0
    assert config.resident == (width <= 32_768)
    held = config.block_m * config.block_k * (cdiv(width, config.block_k) if config.resident else 1)
    assert held <= 64 * 32 * config.num_warps


@pytest.mark.parametrize("m", [1, 16, 64, 128, 256, 4096])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (14336, 4096), (4096, 14336)])
def test_most_sms_get_work(m, n, k):
    config = rules.matmul_config(H100, m, n, k)
    assert cdiv(m, config.block_m) * cdiv(n, config.block_n) * config.split_k >= 0.8 * H100.sm_count


def test_tiles_follow_the_gpu():
    assert rules.matmul_config(H100._replace(sm_count=16), 1, 4096, 4096).block_n == 64
    assert rules.matmul_config(H100, 1, 4096, 4096).block_n == 32
    assert rules.matmul_config(H100._replace(shared_memory=50_000), 1, 4096, 4096).block_k == 256


def test_k_is_split_only_when_tiles_are_few_and_deep():
    assert rules.matmul_config(H100, 1, 256, 32768).split_k == 8
    assert rules.matmul_config(H100, 1, 256, 1024).split_k == 1
    assert rules.matmul_config(H100, 1, 4096, 32768).split_k == 1


@pytest.mark.parametrize(
    ("gpu", "m", "tile"),
    [
        (A100, 128, (64, 128, 128, 4, 4)),
        (A100, 1024, (128, 128, 64, 4, 4)),
        (RTX_3090, 4096, (128, 128, 64, 4, 4)),
        (RTX_4090, 128, (64, 64, 256, 4, 3)),
        (RTX_4090, 4096, (256, 128, 64, 8, 4)),
        (H100, 16, (16, 32, 512, 4, 4)),
        (H100, 64, (64, 32, 256, 4, 5)),
        (H100, 256, (64, 128, 256, 4, 4)),
        (H100, 1024, (128, 256, 128, 8, 4)),
        (H100, 4096, (128, 256, 128, 8, 4)),
    ],
)
def test_the_rule_takes_the_tiles_that_won_on_real_cards(gpu, m, tile):
    assert rules.matmul_config(gpu, m, 4096, 4096)[1:6] == tile


@pytest.mark.parametrize("k", [4096, 14336])
def test_an_a100_has_work_for_most_sms_up_to_256_rows(k):
    for m in range(1, 257):
        assert rules.programs(rules.matmul_config(A100, m, 4096, k), m, 4096) >= 96
    assert [rules.matmul_config(A100, m, 4096, k).split_k for m in (128, 256)] == [3, 3]


@settings(max_examples=300)
@given(gpu=gpus, m=st.integers(65, 400), n=st.integers(1, 9000), k=sizes)
def test_many_rows_split_k_only_in_a_matmul_with_a_long_k(gpu, m, n, k):
    config = rules.matmul_config(gpu, m, n, k)
    assert config.split_k == 1 or (m <= 256 and k >= 4 * config.block_k * config.split_k)
    assert rules.batched_config(gpu, 1, m, n, k).split_k == rules.experts_config(gpu, m, 2, n, k).split_k == 1
