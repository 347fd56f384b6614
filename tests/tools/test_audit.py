"""The audit's checks must be able to fail. `python -m tests.tools.audit` applies them to every launch."""

import dataclasses

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper as gluon_hopper

from tests.support import codes
from tests.tools import audit, cases
from tests.tools.offline import compile_launches
from tritonq.backends.protocol import Form
from tritonq.backends.triton.kernels import hopper, matmul
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.core.attention import Attention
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


@gluon.jit
def _wait_for_all(acc):
    return gluon_hopper.warpgroup_mma_init(gluon_hopper.warpgroup_mma_wait(0, deps=(acc,)))


@pytest.mark.parametrize("variant", ["overlapped", "specialized"])
def test_it_finds_a_gluon_kernel_whose_wgmma_does_not_overlap(monkeypatch, variant):
    case = forced(MatmulConfig(variant, 64, 64, 64, 4, 3))
    assert faults(H100, case) == []
    monkeypatch.setattr(hopper, "_wait_for_the_step_before", _wait_for_all)
    for name in (f"{variant}_kernel", "_multiply_tiles"):  # anew, as each remembers what it calls
        monkeypatch.setattr(hopper, name, gluon.jit(getattr(hopper, name).fn))
    assert faults(H100, case) == ["wgmma does not overlap"]


def test_it_finds_a_dependent_launch_that_does_not_wait_first():
    case = cases.layer_case(1, 256, 256, smoothed=False)
    for launch in compile_launches(H100, case.call):
        assert launch.is_dependent
        assert audit.faults(launch, H100, case) == []
        late = dataclasses.replace(launch, ptx=launch.ptx.replace("griddepcontrol.wait", "") + "griddepcontrol.wait")
        assert audit.faults(late, H100, case) == ["touches memory before it waits for the kernel before it"]


def test_it_finds_what_an_attention_kernel_lacks():
    case = cases.attention_case("small", Attention(1, 1, 32, 0.1), Form("static"))
    (launch,) = compile_launches(H100, case.call)
    assert audit.faults(launch, H100, case) == []
    for instruction, fault in (
        ("mma.sync", "no tensor-core"),
        ("cp.async.cg", "no async"),
        ("__assertfail", "is full"),
    ):
        (found,) = audit.faults(dataclasses.replace(launch, ptx=launch.ptx.replace(instruction, "")), H100, case)
        assert fault in found
