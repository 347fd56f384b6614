import pytest


@pytest.fixture
def ao():
    return pytest.importorskip("torch.ao.quantization")
