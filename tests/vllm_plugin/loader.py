"""Load a folder as `vllm serve` does, through its arguments, plugins, config, model and loader, and run the model.

The wheel has no CPU kernels, so the engine cannot start. PyTorch's attention stands in for the paged one.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class WithoutEngine(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        """The real one prepares the engine's workers."""


vllm.platforms.current_platform = WithoutEngine()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.model_loader import base_loader, get_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402


def attend(layer, query, key, value, **_):
    """For one whole prompt."""
    heads = (each.reshape(len(query), -1, layer.head_size).transpose(0, 1) for each in (query, key, value))
    options = {"is_causal": True, "scale": layer.impl.scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(*heads, **options).transpose(0, 1).flatten(1)


Attention.forward = attend
torch.accelerator.empty_cache = lambda: None
torch.ops._C.gelu_new = None  # a layer looks it up, and then runs PyTorch's
registry._run_in_subprocess = lambda inspect: inspect()  # which saves importing vLLM again for each architecture


def load(folder, dtype="float32", rank=0, ranks=1, store=None, is_run=True):
    """The model, and a function from token ids to its logits."""
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    config = EngineArgs(str(folder), dtype=dtype, tensor_parallel_size=ranks, **options).create_engine_config()
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(ranks, rank, f"file://{store or folder}.store", rank, "gloo")
            distributed.initialize_model_parallel(ranks)
        with nullcontext() if is_run else mock.patch.object(base_loader, "process_weights_after_loading"):
            model = get_model(vllm_config=config)

    @torch.inference_mode()
    def logits(ids):
        with set_current_vllm_config(config), set_forward_context(None, config):
            return model.compute_logits(model(ids, torch.arange(len(ids))))

    return model, logits


if __name__ == "__main__":  # one of two ranks, for each folder in a folder
    home, rank = Path(sys.argv[1]), int(sys.argv[2])
    results = {}
    for folder in sorted(path for path in home.iterdir() if path.is_dir()):
        model, logits = load(folder, rank=rank, ranks=2, store=home / "ranks")
        codes = sum({own.data_ptr(): own.numel() for own in model.parameters() if own.dtype == torch.int8}.values())
        results[folder.name] = logits(torch.load(home / "ids.pt")), codes
    torch.save(results, home / f"rank{rank}.pt")
