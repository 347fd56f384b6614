import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.blocks.support import assert_same, both

ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.Hardswish, nn.SiLU, nn.GELU, lambda: nn.GELU("tanh")]
ACTIVATIONS += [lambda: nn.ELU(0.5), lambda: nn.LeakyReLU(0.3, inplace=True)]
OTHERS = [nn.Identity, nn.Dropout, nn.Softplus, nn.Hardtanh, lambda: nn.LayerNorm(64), lambda: nn.RMSNorm(64, eps=0.1)]
OTHERS += [
    lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh()),
    lambda: nn.BatchNorm1d(64),
    lambda: nn.LayerNorm((64, 64)),
]
LAYERS = [lambda: nn.Linear(64, 64), lambda: nn.Conv1d(64, 64, 3, padding=1)]


@pytest.mark.filterwarnings("ignore:.*cannot be converted")
@settings(max_examples=60)
@given(parts=st.lists(st.sampled_from(LAYERS * 6 + ACTIVATIONS + OTHERS), max_size=6), static=st.booleans())
def test_any_sequence_computes_the_same(parts, static):
    x = torch.randn(2, 64, 64)
    model = models.with_statistics(nn.Sequential(nn.Linear(64, 64), *(part() for part in parts)))
    fused = tritonq.convert(model, **{"calibration": [x], "activations": "static"} if static else {})
    with torch.enable_grad():  # then each module is called
        expected = fused(x).detach()
    assert_same(fused(x).flatten(1), expected.flatten(1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_joins_the_epilogue(device, activation):
    fused, plain = both(nn.Sequential(nn.Linear(64, 64), nn.Dropout(), activation()).eval().to(device))
    assert tritonq.report(fused).to_frame().fusions.tolist() == ["activation"]
    assert_same(fused(x := 5 * torch.randn(3, 64, device=device)), plain(x), least=90)


def image_block():
    return models.with_statistics(
        nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(0.1), nn.Dropout(0.5))
    )


CHANGES = {
    "a norm's weight": lambda model: model[1].weight.mul_(2),
    "its statistics": lambda model: model[1].running_mean.add_(1),
    "its epsilon": lambda model: setattr(model[1], "eps", 2.0),
    "a slope": lambda model: setattr(model[2], "negative_slope", 0.9),
    "training": lambda model: model.train(),
    "dropout alone": lambda model: model[3].train(),
    "sync batch norm": lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model)[1].bias.add_(1),
    "a module less": lambda model: model.__delitem__(1),
    "a module more": lambda model: model.append(nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_batch_norm_and_its_neighbours_stay_themselves(change):
    def after_change(model):
        before = [model(x) for _ in range(3)][-1]
        change(model)
        torch.manual_seed(0)
        out = model(x)
        assert not torch.allclose(out, before, atol=0.01)
        return out.flatten(1)

    (fused, plain), x = both(image_block()), torch.randn(2, 8, 6, 6)
    assert tritonq.report(fused).to_frame().fusions.tolist() == ["batch_norm+activation"]
    assert torch.equal(fused[0](x), plain[0](x))
    assert_same(after_change(fused), after_change(plain), least=90)


def test_a_model_that_converts_while_training_fuses_once_it_is_in_eval_mode():
    model = tritonq.convert(image_block().train())
    assert "1 is in training mode" in str(tritonq.report(model))
    assert len(tritonq.report(model.eval()).fusions) == 2


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_torchvisions_resnets(name):
    torchvision = pytest.importorskip("torchvision")
    block = torchvision.models.get_model(name).layer2
    (fused, plain), x = both(models.with_statistics(block)), torch.randn(2, block[0].conv1.in_channels, 8, 8)
    assert set(tritonq.report(fused).to_frame().fusions) == {
        "batch_norm",
        "batch_norm+activation",
        "batch_norm+residual+activation",
    }
    assert_same(fused(x).flatten(1), plain(x).flatten(1))
