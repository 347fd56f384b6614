"""One of two tensor-parallel ranks. It runs each checkpoint in a folder, and saves the results there."""

import os
import sys
from pathlib import Path

import torch

from tests.vllm_plugin.checkpoints import PROMPTS, int8_bytes
from tests.vllm_plugin.engine import engine, generate

if __name__ == "__main__":
    home, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    for folder in sorted(path for path in home.iterdir() if path.is_dir()):
        torch.distributed.init_process_group("gloo", f"file://{folder}.store", world_size=2, rank=rank)
        with engine(folder, tensor_parallel_size=2, distributed_executor_backend="external_launcher") as llm:
            (size,) = llm.apply_model(lambda model: int8_bytes(model.parameters()))
            results[folder.name] = (*generate(llm, PROMPTS), size)
    torch.save(results, home / f"rank{rank}.pt")
