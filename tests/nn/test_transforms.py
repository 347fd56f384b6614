"""PyTorch's transforms work on a converted model, or our error names the limit."""

import copy

import pytest
import torch
from torch import func, nn

import tritonq
from tests import models
from tests.support import sqnr

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

MODELS = {
    "norm": (lambda: nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32)), (4, 64)),
    "conv": (lambda: nn.Sequential(nn.Conv2d(64, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU()), (2, 64, 5, 5)),
}

TRANSFORMS = {
    "grad": lambda model, x: func.grad(lambda own: model(own).square().sum())(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.flip(0),))[1],
    "vjp": lambda model, x: func.vjp(model, x)[1](model(x).detach())[0],
    "vmap": lambda model, x: func.vmap(model)(torch.stack([x, -x])),
    "trace": lambda model, x: torch.jit.trace(model, torch.randn_like(x)[:1])(x),
    "trace without gradients": lambda model, x: torch.no_grad()(torch.jit.trace)(model, torch.randn_like(x)[:1])(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_transform_gives_what_it_does_in_float(kind, transform):
    build, shape = MODELS[kind]
    original, x = models.with_statistics(build()), torch.randn(shape)
    model = tritonq.convert(copy.deepcopy(original))
    assert sqnr(TRANSFORMS[transform](model, x), TRANSFORMS[transform](original, x)) > 30


@pytest.mark.parametrize("transform", [torch.jit.script, torch.fx.symbolic_trace])
def test_a_transform_that_cannot_work_points_to_export(transform):
    with pytest.raises(tritonq.TritonqError, match=r"use torch\.export"):
        transform(tritonq.convert(models.mlp()))


def test_experts_under_torch_func_name_the_way_round():
    model = tritonq.convert(models.causal("mixtral"))
    with pytest.raises(tritonq.TritonqError, match=r"use torch\.autograd"):
        func.grad(lambda x: model(inputs_embeds=x).logits.sum())(torch.randn(1, 3, 64))
