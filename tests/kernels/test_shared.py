import pytest
import torch

from tests.support import codes, exact_product
from tritonq.config import Epilogue
from tritonq.kernels.shared import shared
from tritonq.tuning.configs import MatmulConfig

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize(
    "config", [MatmulConfig("decode", 16, 32, 64, 4, 3), MatmulConfig("grouped", 64, 128, 64, 4, 3, 1, 2)]
)
@pytest.mark.parametrize("widths", [(128, 64), (70, 1, 200), (256, 64, 64)])
def test_each_part_of_a_shared_matmul_is_its_own(kernel_device, config, widths):
    m = 13 if config.variant == "decode" else 150
    x, weights = codes(m, 144, device=kernel_device), [codes(n, 144, device=kernel_device) for n in widths]
    x_scale = 2.0 ** torch.randint(3, (m,), device=kernel_device)
    scales = [2.0 ** torch.randint(3, (n,), device=kernel_device) for n in widths]
    biases = [None if i == 1 else codes(n, device=kernel_device) * 16.0 for i, n in enumerate(widths)]
    out = shared(
        x, weights, [Epilogue(torch.float32, x_scale, *own) for own in zip(scales, biases, strict=True)], config
    )
    for part, weight, scale, bias in zip(out.split([m * n for n in widths]), weights, scales, biases, strict=True):
        expected = exact_product(x, weight).to(kernel_device) * x_scale[:, None] * scale + (0 if bias is None else bias)
        assert torch.equal(part.view(m, -1), expected)
