import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import gluon_model
from tests.support import assert_same_output, codes, exact_product
from tritonq.backends.triton import dispatch, interpreter, launch
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import RISKY, MatmulConfig
from tritonq.backends.triton.tiling.gpu import INTERPRETER, KNOWN_GPUS
from tritonq.core import reference
from tritonq.core.config import ACTIVATIONS, FLOAT_DTYPES, Epilogue

pytestmark = pytest.mark.usefixtures("poisoned")

VARIANTS = {
    "grouped": MatmulConfig("grouped", 64, 128, 64, 4, 3, group_m=2),
    "grouped split": MatmulConfig("grouped", 64, 128, 32, 4, 3, split_k=3, group_m=2),
    "persistent": MatmulConfig("persistent", 64, 128, 64, 4, 3, group_m=2),
    "overlapped": MatmulConfig("overlapped", 64, 128, 64, 4, 4, group_m=2),
    "specialized": MatmulConfig("specialized", 64, 128, 64, 4, 3, group_m=2),
    "decode": MatmulConfig("decode", 64, 32, 64, 4, 3),
    "decode swapped": MatmulConfig("decode", 16, 64, 64, 4, 3),
    "decode split": MatmulConfig("decode", 16, 32, 32, 4, 3, split_k=4),
}
variants = pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def _with_gluon(monkeypatch, pytestconfig):
    if not pytestconfig.getoption("--compile-for"):
        monkeypatch.setattr(interpreter, "run", gluon_model.run)


def run(x, weight, epilogue, config, device):
    if config is not None and config.variant in RISKY and (gpu := launch.gpu_of(device)) != INTERPRETER:
        if not config.fits(gpu, len(x), x.shape[1]):
            pytest.skip(f"this GPU cannot run the {config.variant} kernel")
        assert dispatch.may_run(device, f"matmul {config.variant}")  # so that it cannot hang this process
    moved = Epilogue(*(value.to(device) if torch.is_tensor(value) else value for value in epilogue))
    if config is None:
        return dispatch.Dispatcher().matmul(x.to(device), weight.to(device), moved).cpu()
    return matmul(x.to(device), weight.to(device), moved, config, dependent=dispatch.is_dependent(device, len(x))).cpu()


def check_accumulators(m, n, k, config, device):
    x, weight = codes(m, k), codes(n, k)
    out = run(x, weight, Epilogue(torch.float32, torch.ones(m), torch.ones(n)), config, device)
    assert torch.equal(out, exact_product(x, weight).float())


def full_epilogue(x, weight, out_dtype):
    (m, k), n = x.shape, len(weight)
    x_zero, weight_zero = codes(m).int(), codes(n).int()
    epilogue = Epilogue(
        out_dtype,
        x_scale=(torch.rand(m) + 0.5) / 200,
        weight_scale=(torch.rand(n) + 0.5) / 2000,
        bias=torch.randn(n).bfloat16(),
        x_zero_point=x_zero,
        weight_sum=weight.sum(1, dtype=torch.int32),
        weight_zero_point=weight_zero,
        x_sum=x.sum(1, dtype=torch.int32) - k * x_zero,
        activation="leaky_relu",
        activation_param=0.25,
    )
    if out_dtype == torch.int8:
        return epilogue._replace(out_scale=torch.tensor([0.02]), out_zero_point=torch.tensor([-50], dtype=torch.int32))
    return epilogue


@variants
@pytest.mark.parametrize(("n", "k"), [(1, 1), (256, 256), (259, 333)])
def test_accumulators_are_exact(kernel_device, config, n, k):
    for m in (1, config.block_m - 3, config.block_m) if config.variant == "decode" else (1, 128, 321):
        check_accumulators(m, n, k, config, kernel_device)


@pytest.mark.parametrize("variant", ["grouped", "persistent", "overlapped"])
@pytest.mark.parametrize("n", [32, 64, 96, 128, 192, 576])
def test_a_last_tile_that_ends_where_one_of_its_halves_does(kernel_device, variant, n):
    x, weight, config = codes(70, 64), codes(n, 64), MatmulConfig(variant, 128, 256, 64, 8, 3)
    for epilogue in (Epilogue(torch.float32, torch.ones(70), torch.ones(n)), full_epilogue(x, weight, torch.float32)):
        assert_same_output(run(x, weight, epilogue, config, kernel_device), reference.matmul(x, weight, epilogue))


@variants
@pytest.mark.parametrize("out_dtype", [*FLOAT_DTYPES, torch.int8], ids=str)
def test_the_full_epilogue_on_every_variant(kernel_device, config, out_dtype):
    x, weight = codes(13 if config.variant == "decode" else 70, 144), codes(150, 144)
    epilogue = full_epilogue(x, weight, out_dtype)._replace(residual=torch.randn(len(x), 150).half())
    assert_same_output(run(x, weight, epilogue, config, kernel_device), reference.matmul(x, weight, epilogue))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_from_tiny_to_huge(kernel_device, activation):
    """Each row is one magnitude, and the error is relative, so an approximation that fails near zero shows."""
    x, weight = torch.ones(12, 1, dtype=torch.int8), torch.arange(-128, 128).to(torch.int8)[:, None]
    magnitude = torch.tensor([1e-20, 1e-8, 1e-4, 1e-2, 0.1, 0.2, 1, 4, 8, 200, 1e20, float("nan")])
    epilogue = Epilogue(torch.float32, magnitude / 128, torch.ones(256), activation=activation, activation_param=0.3)
    actual, expected = run(x, weight, epilogue, None, kernel_device), reference.matmul(x, weight, epilogue)
    unit = magnitude.clamp(max=1)[:, None]
    assert_same_output(actual / unit, expected / unit, magnitude=2)
    assert actual[-1].isnan().all()


@pytest.mark.parametrize(
    ("arch", "m"), [(90, 1), (90, 17), (90, 64), (80, 128), (90, 128), (80, 512), (89, 1024), (90, 600)]
)
def test_the_tiles_that_a_gpu_gets(kernel_device, arch, m):
    gpu = launch.gpu_of(kernel_device) if kernel_device.type == "cuda" else KNOWN_GPUS[arch]
    check_accumulators(m, 300, 1088, rules.matmul_config(gpu, m, 4096, 14336), kernel_device)


@pytest.mark.parametrize("variant", ["persistent", "specialized"])
def test_a_persistent_program_takes_several_tiles(kernel_device, variant):
    config = VARIANTS[variant]
    m = config.block_m * launch.gpu_of(kernel_device).sm_count + 5
    check_accumulators(m, 300, 256, config, kernel_device)


@given(m=st.integers(1, 150), n=st.integers(1, 300), k=st.integers(1, 600))
def test_any_shape(kernel_device, m, n, k):
    check_accumulators(m, n, k, None, kernel_device)
