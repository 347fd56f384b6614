import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cpu.fence import fence_outputs, fenced
from tests.support import assert_same_codes, assert_same_output, codes, exact_product
from tritonq.core import reference
from tritonq.core.config import ACTIVATIONS, FLOAT_DTYPES, Epilogue, Quantizer, QuantParams, round_up


def sums(cpu, x, weight):
    """Exactly, even beyond fp32: a zero point takes the expected sum of the first row away."""
    first = exact_product(x[:1], weight)[0]
    out = cpu.matmul(x, weight, Epilogue(torch.float32, 1.0, torch.ones(len(weight)), None, 1, first.int()))
    return out.long() + first


@settings(max_examples=40)
@given(m=st.integers(1, 140), n=st.integers(1, 220), k=st.integers(1, 500), at_end=st.booleans())
def test_accumulators_are_exact_between_fences(cpu, m, n, k, at_end):
    x, weight = fenced(codes(m, k), at_end), fenced(codes(n, k), at_end)
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        out = cpu.matmul(x, weight, Epilogue(torch.float32, 1.0, fenced(torch.ones(n), at_end)))
    assert torch.equal(out.long(), exact_product(x, weight))


@pytest.mark.parametrize("rows", [1, 4, 70])
@pytest.mark.parametrize("k", [64, 131_068])
@pytest.mark.parametrize("value", [127, -127, -128])
def test_extreme_codes_neither_saturate_nor_overflow(cpu, rows, k, value):
    x = torch.full((rows, k), value, dtype=torch.int8)
    weight = torch.tensor([127, -128, -127, 1], dtype=torch.int8)[:, None].repeat(1, k)
    assert torch.equal(sums(cpu, x, weight), exact_product(x[:1], weight).expand(rows, -1))


@pytest.mark.parametrize("rows", [4, 20])
def test_no_pair_of_neighbouring_weights_saturates(cpu, rows):
    every = torch.arange(-128, 128).to(torch.int8)
    weight = torch.zeros(256 * 256, 150, 2, dtype=torch.int8)
    weight[torch.arange(len(weight)), torch.arange(len(weight)) % 150] = torch.cartesian_prod(every, every)
    x = torch.tensor([[127, 127], [127, -127], [-127, 127], [-127, -127]], dtype=torch.int8).repeat(rows // 4, 150)
    out = cpu.matmul(x, weight.flatten(1), Epilogue(torch.float32, 1.0, torch.ones(len(weight))))
    assert torch.equal(out, x[:, :2].float() @ weight.sum(1, dtype=torch.int8).float().T)


@settings(max_examples=30)
@given(
    m=st.integers(1, 70),
    k=st.integers(1, 700),
    dtype=st.sampled_from(FLOAT_DTYPES),
    rotate=st.booleans(),
    static=st.booleans(),
)
def test_codes_and_scales_are_the_references_bit_for_bit(cpu, m, k, dtype, rotate, static):
    x = (torch.randn(m, k) * torch.randn(m, k).mul(2).exp()).to(dtype)
    fixed = (torch.tensor([0.05]), torch.tensor([9], dtype=torch.int32)) if static else ()
    quantizer = Quantizer(round_up(k, 64) if rotate else k, rotate, fenced(torch.rand(k) + 0.5, True), *fixed)
    torch.testing.assert_close(
        cpu.quantize(fenced(x, True), quantizer), reference.quantize(x, quantizer), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_float_is_read_and_rounded_as_torch_does(cpu, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    zeros, ones = torch.zeros(len(every), 4, dtype=torch.int8), torch.ones(len(every))

    def through(bias, out_dtype):
        return cpu.matmul(zeros[:1], zeros, Epilogue(out_dtype, 1.0, ones, bias))[0]

    torch.testing.assert_close(through(every, torch.float32), every.float(), rtol=0, atol=0, equal_nan=True)
    for share in (0.49, 0.5, 0.51):
        between = every.float() + share * (every.roll(-1).float() - every.float())
        torch.testing.assert_close(through(between, dtype), between.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_close_everywhere(cpu, name):
    y = torch.cat(
        [torch.linspace(-20, 20, 4001), torch.tensor([1e-20, -1e-6, 88.5, -88.5, 200, -200, 1e9, -1e9, torch.nan])]
    )
    zeros = torch.zeros(len(y), 4, dtype=torch.int8)
    out = cpu.matmul(
        zeros[:1], zeros, Epilogue(torch.float32, 1.0, torch.ones(len(y)), y, activation=name, activation_param=0.7)
    )
    assert_same_output(out[0], reference.activate(y.double(), name, 0.7).float(), magnitude=1)


@given(channels=st.integers(1, 5), size=st.sampled_from([1, 7, 100, 20_000]), at_end=st.booleans())
def test_codes_to_codes_between_fences(cpu, channels, size, at_end):
    x, slopes = fenced(codes(2, channels, size), at_end), fenced(torch.randn(channels), at_end)
    params = QuantParams(0.0517, 3), QuantParams(0.0313, -20)
    with pytest.MonkeyPatch.context() as patch:
        fence_outputs(patch, at_end)
        outs = cpu.activation(x, *params, "leaky_relu", 0.0, slopes), cpu.softmax(x[0], *params)
    assert_same_codes(outs[0], reference.activation(x, *params, "leaky_relu", 0.0, slopes))
    assert_same_codes(outs[1], reference.softmax(x[0], *params))
