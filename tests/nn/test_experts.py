import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.backends.triton import launch
from tritonq.nn import Int8Experts


def experts_of(kind="mixtral", **options):
    return models.causal(kind, **options).model.layers[0].mlp.experts


def routed(tokens, count=4, device="cpu", dtype=torch.float32):
    weights, index = torch.rand(tokens, count).topk(2)
    return torch.randn(tokens, 64).to(device, dtype), index.to(device), weights.to(device)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (9, torch.float16), (70, torch.float32)])
@torch.no_grad()
def test_it_computes_what_the_float_module_does(device, kind, tokens, dtype):
    original, inputs = experts_of(kind).to(device, dtype), routed(tokens, device=device, dtype=dtype)
    actual = Int8Experts.from_float(original)(*inputs)
    assert actual.dtype == dtype
    assert sqnr(actual, original(*inputs)) > 33


@torch.no_grad()
def test_keywords_no_tokens_and_a_token_on_its_own(device):
    layer, (x, index, weights) = Int8Experts.from_float(experts_of().to(device)), routed(5, device=device)
    x[3] = float("nan")
    together = layer(x, top_k_weights=weights, top_k_index=index.int())
    torch.testing.assert_close(layer(x[:1], index[:1], weights[:1]), together[:1], rtol=1e-6, atol=1e-9)
    assert together.isnan().any(dim=1).tolist() == [False, False, False, True, False]
    assert layer(x[:0], index[:0], weights[:0]).shape == (0, 64)


@pytest.mark.parametrize(("tokens", "expected"), [(4, 4), (40, 6)])
@torch.no_grad()
def test_the_host_never_looks_at_the_routing(kernel_device, tokens, expected):
    """Its work is the same for any number of experts, and it would run on tensors that have no values."""
    work = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            work[-1].append(str(func))
            return func(*args, **kwargs or {})

    for count in (4, 32):
        layer = Int8Experts.from_float(experts_of(num_local_experts=count).to(kernel_device))
        inputs = routed(tokens, count, kernel_device)
        work.append([])
        with mock.patch.object(launch, "launch", return_value=None) as launched, Counter():
            layer(*inputs)
        assert launched.call_count == expected
    assert work[0] == work[1]
    assert not [op for op in work[0] if any(word in op for word in ("scalar_dense", "nonzero", "unique", "sort"))]


@torch.no_grad()
def test_a_cuda_graph_replays_with_other_routing(cuda):
    layer, inputs = Int8Experts.from_float(experts_of().to(cuda)), routed(40, device=cuda)
    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*inputs)
    for tensor, new in zip(inputs, routed(40, device=cuda), strict=True):
        tensor.copy_(new)
    graph.replay()
    assert torch.equal(out, layer(*inputs))


@torch.no_grad()
def test_it_compiles_whole():
    layer = Int8Experts.from_float(experts_of())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 40):
        assert torch.equal(compiled(*(inputs := routed(tokens))), layer(*inputs))


def test_gradients_pass_through():
    original, (x, index, weights) = experts_of("gpt_oss"), routed(30)
    layer = tritonq.convert(copy.deepcopy(original), calibration=[(x, index, weights)])
    inputs, upstream = (x.requires_grad_(), weights.requires_grad_()), torch.randn(30, 64)
    actual = torch.autograd.grad(layer(x, index, weights), (*inputs, layer.down_proj.bias), upstream)
    expected = torch.autograd.grad(original(x, index, weights), (*inputs, original.down_proj_bias), upstream)
    assert min(map(sqnr, actual, expected)) > 30


@torch.no_grad()
def test_each_expert_is_smoothed_for_its_own_outlier_and_an_idle_one_is_reported(device):
    original, (x, index, weights) = experts_of().to(device), routed(100, 3, device)
    for expert in range(3):
        original.gate_up_proj[expert, 96 + expert] *= 1000
        original.down_proj[expert, :, expert] /= 1000
    rough, smooth = (
        tritonq.convert(copy.deepcopy(original), calibration=data) for data in (None, [(x, index, weights)])
    )
    assert sqnr(smooth(x, index, weights), original(x, index, weights)) > 30
    assert sqnr(rough(x, index, weights), original(x, index, weights)) < 15
    assert smooth.down_proj.multiplier.abs().argmin(dim=1)[:3].tolist() == [0, 1, 2]
    assert (smooth.down_proj.multiplier.abs()[3] == 1).all()
    assert "1 experts not smoothed" in tritonq.report(smooth).to_frame().reason[1]


@pytest.mark.parametrize("change", [lambda y: 1.05 * y, lambda y: y.clamp(max=0.5), lambda y: (y, None)])
def test_experts_that_compute_something_else_stay_float_and_are_counted(change):
    model = models.causal("mixtral")

    class Odd(type(model.model.layers[0].mlp.experts)):
        def forward(self, x, index, weights):
            return change(super().forward(x, index, weights))

    for block in model.model.layers:
        block.mlp.experts.__class__ = Odd
    with pytest.warns(tritonq.TritonqWarning, match=r"mlp\.experts \(Odd applies its experts in a way of its own"):
        tritonq.convert(model)
    assert tritonq.report(model).coverage < 0.15


def test_a_router_stays_float_beside_experts_that_are_plain_layers():
    block = nn.ModuleDict({"gate": nn.Linear(16, 3), "experts": nn.ModuleList(nn.Linear(16, 3) for _ in range(3))})
    rows = tritonq.report(tritonq.convert(block)).to_frame()
    assert rows.status.tolist() == ["float", "int8", "int8", "int8"]
    assert rows.reason[0].startswith("router")
