import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import models
from tests.backends.layers import assert_matches_the_reference, linear_layers
from tests.support import codes, exact_product, kernels, sqnr
from tests.tools.offline import chosen
from tritonq import backends, convert
from tritonq.backends.triton import launch
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue

ONE_LAUNCH = MatmulConfig("quantizing", 16, 64, 64, 4, 3)


@settings(max_examples=25)
@given(case=linear_layers(16), split_k=st.sampled_from([1, 2]))
def test_any_layer_in_one_launch_matches_the_reference(kernel_device, poisoned, case, split_k):
    with chosen(ONE_LAUNCH._replace(split_k=split_k)):
        assert_matches_the_reference(backends.select(kernel_device), case, lambda tensor: tensor.to(kernel_device))


@torch.no_grad()
def test_a_llama_blocks_layers_take_four_launches_up_to_16_rows_and_else_eight(kernel_device):
    model = convert(models.llama(num_hidden_layers=1).to(kernel_device))
    few, many = (models.tokens(1, length).to(kernel_device) for length in (16, 17))
    expected = model(few).logits
    assert kernels(lambda: model(few)) == ["quantize", "decode", "attention", *["quantize", "decode"] * 3]
    with chosen(ONE_LAUNCH):
        assert sqnr(model(few).logits, expected) > 50
        assert kernels(lambda: model(few)) == ["decode", "attention", *["decode"] * 3]
        assert kernels(lambda: model(many)) == ["quantize", "decode"] * 4


@pytest.mark.parametrize("leftover", [0, 1, 3, -1, 2**63 - 1, 0x7FC0_7FC0_7FC0_7FC0, 0x7FA5_8080_FFB2_0003])
def test_counters_work_whatever_their_memory_held_and_leave_no_tag(kernel_device, leftover):
    made = []

    class Dirty(launch.Runner):
        def empty(self, shape, dtype, device):
            made.append(torch.full(shape, leftover if dtype == torch.int64 else 7, dtype=dtype, device=device))
            return made[-1]

    x, weight = codes(3, 256, device=kernel_device), codes(100, 256, device=kernel_device)
    epilogue = Epilogue(torch.float32, 1.0, torch.ones(100, device=kernel_device))
    out = matmul(x, weight, epilogue, MatmulConfig("decode", 16, 64, 64, 4, 3, split_k=4), Dirty())
    assert torch.equal(out.cpu(), exact_product(x, weight).float())
    assert made[-1][:2].tolist() == [0, 0]
