import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tritonq.backends.triton import launch, precompile
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.core.decoder import Projection
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.core.weight import QuantizedWeight


@settings(max_examples=10)
@given(
    arch=st.sampled_from(list(KNOWN_GPUS)),
    shape=st.sampled_from(
        [(6144, 4096), (4096, 14336), (896, 896), (151936, 1536), (8, 4096, 14336), (128, 1536, 2048)]
    ),
    rows=st.lists(st.integers(1, 2000) | st.integers(1, 200_000), min_size=40, max_size=40),
)
def test_no_number_of_rows_takes_a_kernel_that_was_not_compiled_ahead(arch, shape, rows):
    codes = torch.empty(shape, dtype=torch.int8, device="meta")
    projection = Projection(
        LayerSpec(shape[-1], torch.bfloat16, True), QuantizedWeight(codes, codes[..., 0].float()), NO_NORMS
    )
    layer = precompile.Layer(projection, torch.bfloat16, slots=2 * (len(shape) == 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "gpu_of", lambda device: KNOWN_GPUS[arch])
        ahead, taken = (precompile.steps_of(torch.device("cpu"), layer.run, own) for own in (precompile.ROWS, rows))
    assert len(taken) >= 2
    assert {step.options for step in taken} <= {step.options for step in ahead}
