import os
import subprocess
import sys

from tests import models
from tests.support import ROOT


def test_two_gloo_processes_match_one(tmp_path):
    models.causal("llama", attention_bias=True).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "-m", "tests.conversion.parallel_check", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400, check=False
    )
    assert result.stdout.count("ranks agree") == 2, result.stderr[-6000:]
