import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same_codes, codes, exact_product, run_python
from tritonq import cpu, reference
from tritonq.config import Quantizer

x86_only = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="oneDNN's x86 kernels")


@x86_only
@pytest.mark.parametrize("isa", ["AVX2", "ALL"])
def test_saturating_inputs_are_exact_whatever_the_instruction_set(isa):
    script = """
        import torch, tritonq
        one = torch.ones(1)
        for rows in (1, 32, 33, 100):
            for values in ([127], [127, -127], [-128], [127, -128]):
                x, w = (torch.tensor(values, dtype=torch.int8)[torch.randint(len(values), (n, 64))] for n in (rows, 32))
                assert torch.equal(tritonq.ops.matmul(x, w, one, one).long(), x.long() @ w.long().T), (rows, values)
        print(tritonq.cpu.route()[0])
    """
    route = run_python(script, ONEDNN_MAX_CPU_ISA=isa)
    assert ("split inputs" if isa == "AVX2" else "oneDNN") in route


@pytest.mark.parametrize("product", [pytest.param(cpu._split_product, marks=x86_only), cpu._vnni_product])
@given(m=st.integers(1, 70), n=st.integers(1, 70), k=st.integers(1, 1500))
def test_each_route_is_exact(product, m, n, k):
    x, weight = codes(m, k), codes(n, k)
    assert torch.equal(product(x, weight).long(), exact_product(x, weight))


@x86_only
@given(m=st.integers(1, 2), n=st.integers(1, 70), k=st.integers(1, 3000), threads=st.integers(1, 4))
def test_one_or_two_rows_are_exact(m, n, k, threads):
    x, weight = codes(m, k), codes(n, k)
    with mock.patch.object(torch, "get_num_threads", return_value=threads), torch.autocast("cpu"):
        assert torch.equal(cpu._product_without_vnni(x, weight).long(), exact_product(x, weight))


def test_threads_widen_into_buffers_of_their_own():
    def work(seed):
        x, weight = torch.full((1, 512), seed, dtype=torch.int8), torch.full((512, 512), seed, dtype=torch.int8)
        with torch.inference_mode():
            cpu._widened_product(x, weight)
        return {float(value) for _ in range(100) for value in cpu._widened_product(x, weight).unique()}

    assert list(ThreadPoolExecutor(3).map(work, (1, 2, 3))) == [{512}, {2048}, {4608}]


@x86_only
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_sums_beyond_fp32_are_exact(rows):
    x = torch.full((rows, 4097), 127, dtype=torch.int8)
    assert torch.equal(cpu._product_without_vnni(x, x).long(), exact_product(x, x))


def test_a_route_that_saturates_is_passed_over(monkeypatch):
    def saturating(x, weight):
        pairs = ((x.long() + 128)[:, None] * weight.long()).unflatten(-1, (-1, 2)).sum(-1)
        return pairs.clamp(-(2**15), 2**15 - 1).sum(-1) - 128 * weight.long().sum(1)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(cpu, "_split_product", saturating)
    monkeypatch.setattr(cpu, "_vnni_product", exact_product)
    assert cpu.route.__wrapped__()[1] is exact_product
    monkeypatch.setattr(cpu, "_vnni_product", saturating)
    assert cpu.route.__wrapped__()[1] is reference.accumulate


@pytest.mark.parametrize("outlier", [1, 1000])
def test_codes_match_the_reference_but_for_near_ties(outlier):
    x = torch.randn(256, 1000)
    x[:, 5] *= outlier
    quantizer = Quantizer(1024, True, torch.rand(1000) + 0.5)
    (actual, scale), (expected, expected_scale) = cpu.quantize(x, quantizer), reference.quantize(x, quantizer)
    assert_same_codes(actual, expected)
    torch.testing.assert_close(scale, expected_scale, rtol=3e-5, atol=0)


@pytest.mark.parametrize("fickle", [False, True])
def test_rotation_does_not_depend_on_the_batch_even_where_blas_does(monkeypatch, fickle):
    def mm(left, right, out):
        return left.flip(1) @ right.flip(0) if len(left) < 4 else left @ right

    if fickle:
        monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(cpu, "_blas_ignores_batch_size", functools.cache(cpu._blas_ignores_batch_size.__wrapped__))
    x = torch.randn(300, 192) * torch.randn(300, 192).exp()
    together = cpu._rotate(x)
    assert all(torch.equal(cpu._rotate(x[:rows]), together[:rows]) for rows in range(1, 300))
    torch.testing.assert_close(together, reference.rotate(x), rtol=0, atol=1e-3)
