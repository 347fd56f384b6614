import os

import pytest
import torch

import tritonq
from tritonq import backends
from tritonq.backends.cpu import library


@pytest.fixture(params=[library.instruction_set()] if os.environ.get("TRITONQ_CPU_ISA") else library.available())
def cpu(request, monkeypatch):
    """The CPU back end, once for each instruction set that this machine can run, on more threads than one.

    TRITONQ_CPU_ISA narrows that to one.
    """
    monkeypatch.setenv("TRITONQ_CPU_ISA", request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with tritonq.use_backend("cpu"), torch.no_grad():
        chosen = backends.select(torch.device("cpu"))
        assert library.INSTRUCTION_SETS[request.param].label in chosen.detail
        yield chosen
    torch.set_num_threads(threads)
