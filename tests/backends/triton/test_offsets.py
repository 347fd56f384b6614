"""Tensors of more than 2**31 elements."""

import pytest
import torch
from torch import nn
from triton.runtime.interpreter import interpreter_builder

from tests.support import IS_PRETEND, codes, exact_product
from tritonq.backends.triton import interpreter
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.tiling.configs import MatmulConfig, QuantizeConfig
from tritonq.core import reference
from tritonq.core.config import Epilogue, Quantizer
from tritonq.nn import Int8Linear

LONG = 32_832  # times 65,536 is past 2**31


@pytest.fixture
def last_program_only(monkeypatch):
    """Interpret one program. The system never backs the pages that it does not touch, so huge tensors cost nothing."""
    run, set_program = interpreter.run, interpreter_builder.set_grid_idx

    def run_last(kernel, grid, *args, **options):
        def jump(*_):
            interpreter_builder.set_grid_dim(grid[0], 1, 1)
            set_program(grid[0] - 1, 0, 0)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", jump)
        run(kernel, (1,), *args, **options)

    monkeypatch.setattr(interpreter, "run", run_last)


@pytest.mark.usefixtures("last_program_only")
def test_quantize_reaches_the_last_row():
    x = torch.empty(LONG, 65_536, dtype=torch.float16)
    x[-1] = torch.randn(65_536)
    actual, _ = quantize(x, Quantizer(65_536), QuantizeConfig(1, 16_384, 4))
    assert torch.equal(actual[-1:], reference.quantize(x[-1:], Quantizer(65_536))[0])


@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize(
    ("variant", "m", "n", "k"),
    [("grouped", LONG, 65_536, 32), ("grouped", LONG, 16, 65_536), ("decode", 16, LONG, 65_536)],
)
def test_matmul_reaches_the_last_tile(variant, m, n, k):
    x, weight = torch.empty(m, k, dtype=torch.int8), torch.empty(n, k, dtype=torch.int8)
    x[-16:], weight[-16:] = codes(16, k), codes(16, k)
    epilogue = Epilogue(torch.float32, torch.ones(m), torch.ones(n))
    out = matmul(x, weight, epilogue, MatmulConfig(variant, 16, 16, 4096, 4, 3))
    assert torch.equal(out[-16:, -16:], exact_product(x[-16:], weight[-16:]).float())


@pytest.mark.parametrize(("k", "n"), [(32, 65_536), (65_536, 32)])
def test_the_last_rows_equal_the_same_rows_alone(cuda, k, n):
    k, n = (min(size, 256) if IS_PRETEND else size for size in (k, n))
    layer = Int8Linear.from_float(nn.Linear(k, n, device=cuda, dtype=torch.float16))
    x = torch.randn(101 if IS_PRETEND else LONG, k, device=cuda, dtype=torch.float16)
    with torch.no_grad():
        assert torch.equal(layer(x)[-100:], layer(x[-100:]))
