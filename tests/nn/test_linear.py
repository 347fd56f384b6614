import copy
import pickle

import pytest
import torch
from torch import nn

import tritonq
from tests.support import assert_same_output, sqnr
from tritonq.nn import Int8Linear


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def pair(k, n, device="cpu", **options):
    layer = nn.Linear(k, n, device=device)
    return layer, Int8Linear.from_float(layer, **options)


def filled(k, n, value, **options):
    layer = nn.Linear(k, n, bias=False, **options)
    nn.init.constant_(layer.weight, value)
    return layer


@pytest.mark.parametrize("compiled", [False, True])
def test_any_number_of_rows_and_dimensions(device, compiled):
    torch.compiler.reset()
    original, layer = pair(64, 64, device)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    for shape in [(1,), (2,), (16,), (17,), (), (2, 3, 12)]:
        x = torch.randn(*shape, 64, device=device)
        assert sqnr(run(x), original(x)) > 37
        assert torch.equal(run(x), layer(x))


def test_lengths_share_one_compiled_graph():
    torch.compiler.reset()
    _, layer = pair(64, 32)
    graphs = []
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for m in (5, 40, 300):
        x = torch.randn(m, 64)
        assert torch.equal(run(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.parametrize(("k", "n"), [(1, 1), (33, 7), (13653, 64), (64, 50257)])
@pytest.mark.parametrize("rotate", [False, True])
def test_ragged_sizes(device, k, n, rotate):
    original, layer = pair(k, n, device, multiplier=torch.rand(k) / 2 + 0.75, rotate=rotate)
    x = torch.randn(24, k, device=device)
    out, expected = layer(x), original(x)
    assert out.is_contiguous()
    assert sqnr(out, expected) > 36
    assert sqnr(out[:, -1], expected[:, -1]) > 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("m", [3, 70])
def test_the_kernels_give_the_references_output(kernel_device, dtype, m):
    layer = pair(200, 72, kernel_device, multiplier=torch.rand(200) + 0.5)[1].to(dtype)
    x = torch.randn(m, 200, device=kernel_device, dtype=dtype)
    with tritonq.use_backend("reference"):
        expected = layer(x)
    assert_same_output(layer(x), expected)


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)])
def test_empty_inputs(device, shape):
    assert pair(64, 8, device)[1](torch.empty(shape, device=device)).shape == (*shape[:-1], 8)


def test_views_equal_their_contiguous_copies(device):
    _, layer = pair(64, 24, device)
    base = torch.randn(2, 8, 128, device=device)
    for x in (
        base[..., :64].contiguous()[:, 2:5],
        base[0, :, 3:67],
        base.view(64, 32).T,
        base[..., ::2],
        base[0, 0, :64].expand(5, 64),
        base.view(-1)[1:193].view(3, 64),
    ):
        assert torch.equal(layer(x), layer(x.clone(memory_format=torch.contiguous_format)))


def test_zero_rows_and_columns(device):
    original = nn.Linear(64, 8, device=device)
    original.weight[2], original.weight[:, 5] = 0, 0
    x = torch.randn(3, 64, device=device)
    x[1] = 0
    out = Int8Linear.from_float(original)(x)
    assert torch.equal(out[1], original.bias)
    assert (out[:, 2] == original.bias[2]).all()
    assert sqnr(out, original(x)) > 37


@pytest.mark.parametrize("rotate", [False, True])
def test_fp16_does_not_overflow_on_the_way(device, rotate):
    layer = Int8Linear.from_float(filled(4096, 8, 0.01, dtype=torch.float16, device=device), rotate=rotate)
    out = layer(torch.full((2, 4096), 10.0, dtype=torch.float16, device=device))
    torch.testing.assert_close(out, torch.full_like(out, 409.6), rtol=2e-3, atol=0)


@pytest.mark.parametrize("cast", [nn.Module.half, lambda m: m.to(torch.bfloat16), lambda m: m.type(torch.HalfTensor)])
def test_scales_keep_their_bits_when_the_parent_is_cast(cast):
    parent = nn.Sequential(Int8Linear.from_float(filled(64, 8, 1e-6), multiplier=torch.full((64,), 1.2345678)))
    before = copy.deepcopy(parent.state_dict())
    cast(parent)
    torch.testing.assert_close(parent.state_dict(), before, rtol=0, atol=0)
    out = parent(torch.full((1, 64), 1000.0, dtype=parent[0].weight.dtype))
    assert out.dtype.itemsize == 2
    torch.testing.assert_close(out, torch.full_like(out, 0.064), rtol=1e-2, atol=0)


@pytest.mark.parametrize("neighbour", [1000.0, float("nan"), float("inf")])
@pytest.mark.parametrize("m", [2, 70])
def test_a_row_does_not_depend_on_its_neighbours(device, neighbour, m):
    _, layer = pair(100, 24, device)
    x = torch.randn(m, 100, device=device)
    x[1, 7] *= neighbour
    out = layer(x)
    assert torch.equal(out[:1], layer(x[:1]))
    assert out.isnan().all(dim=1).tolist() == [row == 1 and neighbour != 1000 for row in range(m)]


def test_autocast_sets_only_the_output_dtype(device):
    _, layer = pair(64, 8, device)
    x = torch.randn(40, 64, device=device)
    with torch.autocast(device.type, dtype=torch.float16):
        out = layer(x)
    assert_same_output(out, layer(x).half())


def test_gradients_pass_through():
    original, layer = pair(100, 24, multiplier=torch.rand(100) + 0.5)
    x, upstream = torch.randn(2, 5, 100, requires_grad=True), torch.randn(2, 5, 24)
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(f(x), (x, original.bias), upstream) for f in (layer, original))
    assert sqnr(actual[0], expected[0]) > 38
    torch.testing.assert_close(actual[1], expected[1])


def test_copies_give_the_same_output():
    _, layer = pair(100, 24, multiplier=torch.rand(100) + 0.5)
    _, loaded = pair(100, 24, multiplier=torch.ones(100), rotate=False)
    loaded.load_state_dict(layer.state_dict())
    x = torch.randn(3, 100)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert torch.equal(other(x), layer(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight"):
        nn.Linear(100, 24).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("multiplier", [torch.ones(3), torch.zeros(4), torch.full((4,), float("inf"))])
def test_a_bad_multiplier_is_refused(multiplier):
    with pytest.raises(tritonq.TritonqError, match="4 non-zero finite values"):
        pair(4, 4, multiplier=multiplier)


def test_a_layer_constructed_in_inference_mode_holds_ordinary_tensors():
    original = nn.Linear(8, 8)
    with torch.inference_mode():
        layer = Int8Linear(original, multiplier=torch.ones(8))
    assert not any(buffer.is_inference() for buffer in layer.buffers())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    _, layer = pair(100, 24)
    pieces = [torch.randn(3, 100), torch.randn(5, 100)]
    out = layer(torch.nested.nested_tensor(pieces, layout=layout))
    assert out.layout == layout
    assert all(torch.equal(actual, layer(piece)) for actual, piece in zip(out.unbind(), pieces, strict=True))
