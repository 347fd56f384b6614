"""One rank of `test_parallel.py`, under torchrun."""

import copy
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import tritonq
from tests import models
from tests.support import code_blocks, sqnr


def everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_pytorchs_plan(mesh, width, options):
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, 32)), torch.randn(4, 6, 64)
    if options:
        x[..., 5] *= 100
        original[0].weight.data[:, 5] /= 100
        options = options | {"calibration": [x]}
    single = tritonq.convert(copy.deepcopy(original), fuse=False, **options)
    column = ColwiseParallel(use_local_output=False)
    model = parallelize_module(copy.deepcopy(original), mesh, {"0": column, "2": RowwiseParallel()})
    report = tritonq.report(tritonq.convert(model, **options))
    assert report.coverage == 1
    assert model[0].local.codes.shape[0] == len(torch.arange(width).chunk(2)[dist.get_rank()])
    assert min(sqnr(model(x), single(x)), sqnr(model(x), original(x))) > 33
    if options:
        assert all(torch.allclose(own, single[0].multiplier) for own in everywhere(model[0].local.multiplier))
        torch.testing.assert_close(torch.cat(everywhere(model[2].local.multiplier)).abs(), single[2].multiplier.abs())
        assert everywhere(report.sqnr.tolist()) == [report.sqnr.tolist()] * 2
    grads = (torch.autograd.grad(f(x.requires_grad_()).square().sum(), x)[0] for f in (model, original))
    assert sqnr(*grads) > 30


def check_sequence_parallel(mesh):
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 32)), torch.randn(2, 6, 64)
    plan = {"0": ColwiseParallel(input_layouts=Shard(1)), "1": RowwiseParallel(output_layouts=Shard(1))}
    own = x.chunk(2, 1)[dist.get_rank()]
    model = tritonq.convert(parallelize_module(copy.deepcopy(original), mesh, plan), calibration=[own])
    assert sqnr(model(own), original(own)) > 35


@torch.no_grad()
def check_transformers_plan(folder):
    ids = torch.arange(3, 27).view(2, 12)
    plan = (
        {"distributed_config": DistributedConfig(tp_size=2)}
        if hasattr(DistributedConfig, "tp_size")
        else {"tp_plan": "auto"}
    )
    for options in ({}, {"calibration": [ids], "activations": "static"}):
        single = tritonq.convert(transformers.AutoModelForCausalLM.from_pretrained(folder), **options)
        model = tritonq.convert(transformers.AutoModelForCausalLM.from_pretrained(folder, **plan), **options)
        assert (tritonq.report(model).to_frame().status == "int8").sum() == 14
        assert tritonq.report(model).to_frame()["shape"][6] == "64x80"  # half of the first down projection
        assert tritonq.report(model).to_frame().alpha.count() == 14, tritonq.report(model)
        assert sqnr(model(ids).logits, single(ids).logits) > 30
    if "distributed_config" in plan:
        exec(*code_blocks("docs/converting.md", "py"), scope := {"name": folder})
        assert tritonq.report(scope["model"]).coverage == tritonq.report(model).coverage
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3, pad_token_id=0).shape == (2, 15)
    with pytest.raises(tritonq.TritonqError, match="sharded over ranks"):
        tritonq.save(model, f"{folder}/out")


def check_refusals(mesh):
    partial = models.mlp()
    partial[2].weight = nn.Parameter(DTensor.from_local(partial[2].weight.data, mesh, [Partial()]))
    partial[2].bias = nn.Parameter(DTensor.from_local(partial[2].bias.data, mesh, [Replicate()]))
    for model, message in (
        (partial, r"'2' has the placements \(Partial"),
        (fully_shard(models.mlp(), mesh=mesh), "FSDP"),
    ):
        with pytest.raises(tritonq.TritonqError, match=message):
            tritonq.convert(model)
        assert tritonq.report(model).coverage == 0


if __name__ == "__main__":
    warnings.simplefilter("error", tritonq.TritonqWarning)
    dist.init_process_group("gloo")
    two = init_device_mesh("cpu", (2,))
    for width, options in ((256, {}), (201, {"alpha": "auto"}), (512, {"activations": "static"})):
        check_pytorchs_plan(two, width, options)
    check_sequence_parallel(two)
    check_refusals(two)
    check_transformers_plan(sys.argv[1])
    print("ranks agree")
    dist.destroy_process_group()
