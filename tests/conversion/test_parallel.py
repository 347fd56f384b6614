import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import tritonq
from tests import models
from tests.support import ROOT, sqnr
from tritonq.conversion.sources import LinearSource


def test_two_gloo_processes_match_one(tmp_path):
    models.causal("llama", attention_bias=True).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "-m", "tests.conversion.parallel_check", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400, check=False
    )
    assert result.stdout.count("ranks agree") == 2, result.stderr[-6000:]


@pytest.mark.parametrize("first_call", ["before", "during", "after"])
@torch.no_grad()
def test_a_plain_shard_whose_hooks_add_the_bias(tmp_path, first_call):
    """As transformers 5.8 makes a row-wise layer."""

    def before(layer, args):
        if layer.bias is not None:
            layer._bias, layer.bias = layer.bias, None

    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(3, 64)
    model[0]._hf_device_mesh = "mesh"
    model[0].register_forward_pre_hook(before)
    model[0].register_forward_hook(lambda layer, args, out: out + layer._bias)
    expected = model(x) if first_call == "before" else model[0].forward(x)
    tritonq.convert(model, calibration=[x] if first_call == "during" else None)
    assert sqnr(model(x), expected) > 35
    assert not LinearSource(model[0]).clips
    with pytest.raises(tritonq.TritonqError, match="sharded over ranks"):
        tritonq.save(model, tmp_path)
