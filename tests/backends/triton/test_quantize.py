import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same_codes
from tests.tools.offline import compile_kernel
from tritonq.backends.triton import dispatch, launch
from tritonq.backends.triton.kernels.quantize import quantize
from tritonq.backends.triton.tiling import rules
from tritonq.backends.triton.tiling.configs import QuantizeConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.core import reference
from tritonq.core.config import FLOAT_DTYPES, WIDE_BLOCK, Prologue, Quantizer, round_up

pytestmark = pytest.mark.usefixtures("poisoned")

CONFIGS = {
    "one chunk": QuantizeConfig(1, 512, 2),
    "chunks and rows": QuantizeConfig(4, 128, 4),
    "two passes": QuantizeConfig(2, 128, 1, resident=False),
}


def check(x, quantizer, device, config=None):
    moved = Quantizer(*(value.to(device) if torch.is_tensor(value) else value for value in quantizer))
    forced = functools.partial(quantize, config=config, dependent=dispatch.is_dependent(device, len(x)))
    actual, scale = (forced if config else dispatch.Dispatcher().quantize)(x.to(device), moved)
    expected, expected_scale = reference.quantize(x, quantizer)
    torch.testing.assert_close(scale.cpu(), expected_scale, rtol=0, atol=0, equal_nan=True)
    finite = expected_scale.isfinite()
    assert torch.equal(actual.cpu()[finite], expected[finite])


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("scale", ["dynamic", "static", "static with zero point"])
def test_every_variant_equals_the_reference(kernel_device, config, rotate, smooth, scale):
    quantizer = Quantizer(
        320,
        rotate,
        multiplier=torch.rand(300) + 0.5 if smooth else None,
        scale=None if scale == "dynamic" else torch.tensor([0.013]),  # small enough to saturate
        zero_point=torch.tensor([-21], dtype=torch.int32) if "zero" in scale else None,
    )
    x = torch.randn(7, 300)
    x[1], x[2, 299], x[3, 0], x[4] = 0, float("nan"), float("-inf"), x[4] * 1e30
    check(x, quantizer, kernel_device, config)


@pytest.mark.parametrize(("m", "k"), [(1, 4096), (65, 576), (65, 100), (2, 14336), (2, 32800)])
def test_the_tiles_that_a_gpu_gets(kernel_device, m, k):
    width = round_up(k, 64)
    config = rules.quantize_config(KNOWN_GPUS[90], m, width)
    check(torch.randn(m, k).bfloat16(), Quantizer(width, True, torch.rand(k) + 0.5), kernel_device, config)


@given(m=st.integers(1, 70), k=st.integers(1, 400), dtype=st.sampled_from(FLOAT_DTYPES), rotate=st.booleans())
def test_any_shape_and_dtype(kernel_device, m, k, dtype, rotate):
    check(torch.randn(m, k).to(dtype), Quantizer(round_up(k, 64) if rotate else k, rotate), kernel_device)


@pytest.mark.parametrize("config", [QuantizeConfig(2, 128, 4), QuantizeConfig(1, 64, 2, resident=False)])
@pytest.mark.parametrize("kind", ["rms", "gemma", "layer", "bare layer", "silu", "sigmoid"])
def test_prologues_are_pytorchs(kernel_device, config, kind):
    x, up = (torch.randn(7, 600, device=kernel_device) + 3).half().chunk(2, dim=1)
    weight, bias = torch.randn(2, 300, device=kernel_device).half()
    wide, w, b = x.float(), weight.float(), bias.float()
    prologue, expected = {
        "rms": (Prologue(None, weight, None, "rms", 0.1), F.rms_norm(wide, [300], w, 0.1)),
        "gemma": (Prologue(None, weight, None, "rms", 0.1, 1.0), F.rms_norm(wide, [300], w + 1, 0.1)),
        "layer": (Prologue(None, weight, bias, "layer", 0.1), F.layer_norm(wide, [300], w, b, 0.1)),
        "bare layer": (Prologue(norm="layer", eps=0.1), F.layer_norm(wide, [300], eps=0.1)),
        "silu": (Prologue(up, gate="silu"), F.silu(wide) * up),
        "sigmoid": (Prologue(up, gate="sigmoid"), wide.sigmoid() * up),
    }[kind]
    plain = Quantizer(320, True, torch.rand(300, device=kernel_device) + 0.5)
    wanted = reference.quantize(expected, plain)
    for actual in (
        quantize(x, plain._replace(prologue=prologue), config),
        reference.quantize(x, plain._replace(prologue=prologue)),
    ):
        assert_same_codes(actual[0], wanted[0])
        torch.testing.assert_close(actual[1], wanted[1], rtol=1e-5, atol=0)


def compiled_for_h100(m, k, quantizer, dependent=False):
    binaries, gpu = [], KNOWN_GPUS[90]

    class Compiler(launch.Runner):
        def launch(self, kernel, grid, device, *args, **options):
            binaries.append(compile_kernel(gpu, kernel, grid, *args, **options))

    quantize(
        torch.empty(1, k, dtype=torch.bfloat16), quantizer, rules.quantize_config(gpu, m, k), Compiler(), dependent
    )
    return binaries[0]


@pytest.mark.triton
def test_a_gated_row_takes_at_most_30_instructions_for_each_element():
    k = 14336
    gate = Prologue(torch.empty(1, k, dtype=torch.bfloat16), gate="silu")
    binary = compiled_for_h100(4096, k, Quantizer(k, True, torch.empty(k), prologue=gate, block=WIDE_BLOCK))
    executed = binary.asm["sass"].rpartition("EXIT")[0]  # after it comes the division's path for extreme values
    assert 20 < executed.count(";") * 32 * binary.metadata.num_warps / k <= 30


@pytest.mark.triton
def test_a_lone_rows_vectors_are_prefetched_before_the_wait_and_loaded_before_the_norm():
    norm = Prologue(None, torch.empty(4096, dtype=torch.bfloat16), norm="rms")
    ptx = compiled_for_h100(1, 4096, Quantizer(4096, True, torch.empty(4096), prologue=norm), dependent=True).asm["ptx"]
    before, _, after = ptx.partition("griddepcontrol.wait")
    assert (before.count("prefetch.global"), before.count("ld.global")) == (2, 0)
    assert after.rindex("ld.global") < after.index("bar.sync")
