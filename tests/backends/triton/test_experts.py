import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same_output, codes, exact_product
from tritonq.backends.triton.dispatch import Dispatcher
from tritonq.backends.triton.kernels import experts as kernel
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core import reference
from tritonq.core.config import Epilogue, Quantizer

pytestmark = pytest.mark.usefixtures("poisoned")

VARIANTS = {
    "decode": MatmulConfig("decode", 64, 32, 64, 4, 3),
    "decode swapped": MatmulConfig("decode", 16, 64, 64, 4, 3),
    "grouped": MatmulConfig("grouped", 64, 128, 64, 4, 3, group_m=2),
    "grouped swapped": MatmulConfig("grouped", 16, 32, 64, 4, 3, group_m=4),
}

ROUTINGS = {
    "spread": lambda slots, count: torch.randint(count, (slots,)),
    "all to the last": lambda slots, count: torch.full((slots,), count - 1),
    "some to none": lambda slots, count: torch.randint(-2, count + 2, (slots,)),
}


def check(run, device, index, count, fan_out, n, k):
    """Scales are powers of two and biases whole, so the output is exact and still shows a wrong one of either."""
    x, weight = codes(len(index) // fan_out, k), codes(count, n, k)
    x_scale, weight_scale = 2.0 ** torch.randint(3, (len(x),)), 2.0 ** torch.randint(3, (count, n))
    bias = torch.randint(99, (count, n)) * 16.0
    expected = torch.zeros(len(index), n)
    for slot, expert in enumerate(index.tolist()):
        if 0 <= expert < count:
            scales = x_scale[slot // fan_out] * weight_scale[expert]
            expected[slot] = exact_product(x[slot // fan_out], weight[expert]) * scales + bias[expert]
    epilogue = Epilogue(torch.float32, x_scale.to(device), weight_scale.to(device), bias.to(device))
    assert torch.equal(run(x.to(device), weight.to(device), index.to(device), epilogue).cpu(), expected)


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_each_slot_gets_its_own_expert(kernel_device, config, routing, monkeypatch):
    monkeypatch.setattr(kernel, "_SORT_BLOCK", 64)
    for slots in (2, 4, 6, config.block_m) if config.variant == "decode" else (2, 150):
        check(lambda *args: kernel.experts(*args, config), kernel_device, routing(slots, 4), 4, 2, 70, 144)


@given(tokens=st.integers(1, 40), fan_out=st.integers(1, 4), count=st.integers(1, 9), n=st.integers(1, 80))
def test_any_shape(kernel_device, tokens, fan_out, count, n):
    index = torch.randint(count + 1, (tokens * fan_out,))
    for run in (Dispatcher().experts, reference.experts):
        check(run, kernel_device, index, count, fan_out, n, 64)


def test_each_row_takes_its_experts_multiplier(kernel_device):
    x, multiplier, expert = torch.randn(9, 100), torch.rand(3, 100) + 0.5, torch.tensor([0, 2, 1, 1, 0, 2, 2, 3, -1])
    quantizer = Quantizer(128, True, multiplier.to(kernel_device), expert=expert.to(kernel_device))
    expected = reference.quantize(x * multiplier[expert.clamp(0, 2)], Quantizer(128, True))
    for actual, wanted in zip(Dispatcher().quantize(x.to(kernel_device), quantizer), expected, strict=True):
        assert_same_output(actual, wanted)
