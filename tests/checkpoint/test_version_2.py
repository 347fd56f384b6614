"""What commit 42ade19 stored opens whole."""

import pytest
import safetensors.torch
import torch

import tritonq
from tests.checkpoint.write_version_2 import FOLDER, MODELS, outputs
from tests.support import sqnr


def from_state_dict(name):
    (model := MODELS[name]()).load_state_dict(torch.load(FOLDER / f"{name}-state.pt"))
    return model


def from_checkpoint(name):
    return tritonq.load(FOLDER / name, MODELS[name]() if name == "torch_ao" else None)


def from_pickle(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("read", [from_checkpoint, from_state_dict, from_pickle])
def test_it_has_the_same_tensors_and_results_and_can_be_saved_again(name, read, tmp_path):
    model, state = read(name), torch.load(FOLDER / f"{name}-state.pt")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert sqnr(outputs(name, model), safetensors.torch.load_file(FOLDER / "expected.safetensors")[name]) > 60
    assert tritonq.report(model).to_frame().fusions.equals(tritonq.report(MODELS[name]()).to_frame().fusions)
    tritonq.save(model, tmp_path)
    assert torch.equal(outputs(name, tritonq.load(tmp_path, MODELS[name]())), outputs(name, model))
