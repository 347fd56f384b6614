import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import codes, unit_scale
from tritonq import ops
from tritonq.nn import Int8Linear


@pytest.mark.parametrize("op", ["quantize", "matmul", "linear", "experts"])
def test_opcheck(device, op):
    x, weight = torch.randn(100, 5, device=device).T, codes(24, 128, device=device)
    scale, bias, multiplier = (torch.rand(size, device=device) + 0.5 for size in (24, 24, 100))
    arguments = {
        "quantize": (x, True, multiplier, None, None),
        "matmul": (weight, weight, torch.float16, scale / 999, scale, bias, None, None, None, None, "relu", 0.0),
        "linear": (x.clone().requires_grad_(), weight, scale, bias, multiplier, True, torch.float32),
        "experts": (
            *(x.clone().requires_grad_(), weight.view(3, 8, 128), scale.view(3, 8), bias.view(3, 8), multiplier),
            *(torch.arange(10, device=device) % 4, True, torch.float32),
        ),
    }
    results = torch.library.opcheck(getattr(torch.ops.tritonq, op), arguments[op])
    assert set(results.values()) == {"SUCCESS"}


def test_public_ops_compile_whole():
    weight = codes(24, 128)

    def layer(x):
        quantized, scale = ops.quantize(x, rotate=True)
        return ops.matmul(quantized, weight, scale, unit_scale(), activation="silu")

    x = torch.randn(2, 5, 100)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@torch.no_grad()
def test_a_traced_layer_is_one_op():
    layer, x = Int8Linear.from_float(nn.Linear(64, 8)), torch.randn(3, 64)
    for graph in (make_fx(layer)(x).graph, torch.export.export(layer, (x,)).graph):
        assert [node.target for node in graph.nodes if node.op == "call_function"] == [torch.ops.tritonq.linear.default]


def test_meta_tensors_give_shapes():
    layer = Int8Linear.from_float(nn.Linear(64, 8)).to("meta")
    with torch.no_grad():
        assert layer(torch.empty(2, 3, 64, device="meta")).shape == (2, 3, 8)
