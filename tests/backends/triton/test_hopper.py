"""The model on which `test_matmul` runs the Gluon kernels must notice a broken pipeline."""

import pytest
import torch
from triton.runtime.errors import InterpreterError

from tests import gluon_model
from tests.support import codes
from tritonq.backends.triton import interpreter
from tritonq.backends.triton.kernels.matmul import matmul
from tritonq.backends.triton.tiling.configs import MatmulConfig
from tritonq.core.config import Epilogue

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("variant", "left_out", "message"),
    [
        ("overlapped", "fence", "may not have landed"),
        ("overlapped", "wait_for_copies", "may not have landed"),
        ("specialized", "barrier", "may still read"),
        ("specialized", "arrive", "would hang"),
    ],
)
def test_a_missing_step_is_found(monkeypatch, variant, left_out, message):
    monkeypatch.setattr(interpreter, "run", gluon_model.run)
    monkeypatch.setattr(gluon_model.Sm, left_out, gluon_model.nothing)
    epilogue = Epilogue(torch.float32, torch.ones(64), torch.ones(32))
    with pytest.raises(InterpreterError, match=message):
        matmul(codes(64, 512), codes(32, 512), epilogue, MatmulConfig(variant, 64, 32, 64, 4, 3))
