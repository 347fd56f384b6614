from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support import codes, unit_scale
from tritonq import QTensor, ops
from tritonq import nn as qnn
from tritonq.core.spec import NO_NORMS, LayerSpec
from tritonq.nn import Int8Linear
from tritonq.ops.layer import apply


@pytest.mark.parametrize("op", ["quantize", "matmul", "experts"])
def test_opcheck(device, op):
    x, weight = torch.randn(100, 5, device=device).T, codes(24, 128, device=device)
    scale, bias, multiplier = (torch.rand(size, device=device) + 0.5 for size in (24, 24, 100))
    arguments = {
        "quantize": (x, True, multiplier, None, None),
        "matmul": (weight, weight, torch.float16, scale / 999, scale, bias, None, None, None, None, "relu", 0.0),
        "experts": (
            *(x.clone().requires_grad_(), weight.view(3, 8, 128), scale.view(3, 8), bias.view(3, 8), multiplier),
            *(torch.arange(10, device=device) % 4, True, torch.float32),
        ),
    }
    results = torch.library.opcheck(getattr(torch.ops.tritonq, op), arguments[op])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", ["bmm", "conv", "linear", "fused", "activation", "softmax"])
def test_opcheck_with_the_arguments_that_modules_pass(device, op):
    def passed(call):
        class Catcher(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                found.extend([args] if func.name() == f"tritonq::{name}" else [])
                return func(*args, **kwargs or {})

        found = []
        with Catcher(), mock.patch.object(torch.compiler, "is_compiling", return_value=True):
            call()
        return found[0]

    name = "linear" if op == "fused" else op
    x, q = torch.randn(2, 16, 5, 16, device=device), QTensor(codes(2, 16, 16, device=device), 0.1, 3)
    members = [Int8Linear.from_float(nn.Linear(16, n, bias=n > 8).to(device)).quantized_weight() for n in (8, 24)]
    calls = {
        "bmm": lambda: ops.bmm(q.codes, q.codes, 0.1, 0.1, x_zero_point=3),
        "conv": lambda: qnn.Int8Conv2d.from_float(nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect").to(device))(x),
        "linear": lambda: qnn.LinearTanh(16, 8).to(device)(q),
        "fused": torch.no_grad()(lambda: apply(LayerSpec(16, x.dtype, True, norm="rms"), members, NO_NORMS, x)),
        "activation": lambda: qnn.ELU(0.1, 0)(q),
        "softmax": lambda: qnn.Softmax(1)(q),
    }
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, passed(calls[op]))
    if op == "conv":
        arguments[0].requires_grad_()
    assert set(torch.library.opcheck(getattr(torch.ops.tritonq, name), arguments).values()) == {"SUCCESS"}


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


def test_a_fused_op_refuses_to_pass_a_gradient():
    weight, x = Int8Linear.from_float(nn.Linear(16, 8)).quantized_weight(), torch.randn(2, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="traced without gradients"):
        apply(LayerSpec(16, x.dtype, True, activation="relu"), [weight], NO_NORMS, x).sum().backward()
