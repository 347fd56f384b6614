"""The audit's checks must be able to fail. `python -m bench.audit` applies them to every launch."""

import pytest
import torch

from bench import audit, cases
from bench.offline import compile_launches
from tests.support import codes
from tritonq.backends.triton import matmul
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.core.config import Epilogue

pytestmark = pytest.mark.triton

H100 = KNOWN_GPUS[90]


def faults(gpu, case):
    return [fault for launch in compile_launches(gpu, case.call) for fault in audit.faults(launch, gpu, case)]


def forced(config, k=256):
    epilogue = Epilogue(torch.float32, torch.ones(256), torch.ones(256))
    return cases.Case("forced", 256, 256, k, lambda: matmul.matmul(codes(256, k), codes(256, k), epilogue, config))


def test_a_layer_compiles_cleanly():
    case = cases.layer_case(4096, 4096, 4096, smoothed=True)
    quantize, product = compile_launches(H100, case.call)
    assert (quantize.kernel, product.kernel) == ("quantize_kernel", "grouped_kernel")
    assert (audit.tensor_core(product), audit.loads(product)) == ("wgmma", "async")
    assert faults(H100, case) == []


def test_it_finds_a_tile_that_misses_wgmma():
    assert faults(H100, forced(MatmulConfig("grouped", 32, 32, 64, 4, 3))) == ["no wgmma"]


def test_it_finds_spills_and_too_much_shared_memory():
    spills, memory = faults(KNOWN_GPUS[89], forced(MatmulConfig("grouped", 128, 128, 32, 2, 15), k=1024))
    assert spills.startswith("spills")
    assert memory.endswith("over 101376")


def test_it_finds_loads_that_lost_their_alignment(monkeypatch):
    monkeypatch.setattr(matmul, "aligned", lambda tensor: tensor)
    assert "no async loads" in faults(H100, forced(MatmulConfig("grouped", 64, 32, 32, 4, 3), k=255))
