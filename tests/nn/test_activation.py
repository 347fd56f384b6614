import pytest
import torch
from torch import nn

from tests.nn.torch_ao import DEPRECATIONS, as_ours, observed, steps_apart
from tests.support import sqnr
from tritonq import QTensor, TritonqError
from tritonq import nn as qnn

pytestmark = DEPRECATIONS


ACTIVATIONS = {
    "ReLU6": (),
    "Hardswish": (0.03, 20),
    "ELU": (0.04, 50, 1.7),
    "LeakyReLU": (0.05, 60, 0.3),
    "Sigmoid": (1 / 256, 0),
    "Softmax": (1, 0.001, 3),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("scale", "zero_point"), [(0.06, 120), (0.5, 0), (0.01, 255)])
@pytest.mark.parametrize("signed", [False, True])
def test_all_256_inputs(ao, device, name, scale, zero_point, signed):
    values = (torch.arange(256.0).view(2, 32, 4) - zero_point) * scale
    x = torch.quantize_per_tensor(values, scale, zero_point - 128 * signed, torch.qint8 if signed else torch.quint8)
    options = [value - 128 * signed if type(value) is int and i else value for i, value in enumerate(ACTIVATIONS[name])]
    theirs, ours = (getattr(library, name)(*options) for library in (torch.ao.nn.quantized, qnn))
    assert steps_apart(ours(as_ours(x, device)), theirs(x)) <= 1


@pytest.mark.parametrize(
    "module", [nn.Hardswish(), nn.ELU(0.6), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.Softmax(0)], ids=str
)
def test_from_an_observed_activation(ao, module):
    x, name = torch.quantize_per_tensor(torch.randn(9, 30), 0.03, 128, torch.quint8), type(module).__name__
    module = observed(ao, module, x.dequantize())
    ours, theirs = (getattr(library, name).from_float(module) for library in (qnn, torch.ao.nn.quantized))
    assert steps_apart(ours(x), theirs(x)) <= 1
    assert steps_apart(ours(QTensor((x.int_repr() - 128).view(torch.int8), 0.03, 0)), theirs(x)) <= 1
    assert torch.equal(type(ours).from_reference(module, ours.scale, ours.zero_point)(x).codes, ours(x).codes)


@pytest.mark.parametrize("count", [1, 4])
def test_prelu_takes_its_scale_from_its_weight(ao, device, count):
    x, module = (
        torch.quantize_per_tensor(torch.linspace(-6, 2, 256).view(2, 4, 32), 0.03, 190, torch.quint8),
        nn.PReLU(count),
    )
    # torch's rounds the slope of the positive side, 1, to the weight's grid too, so that grid has to reach it.
    module.weight.data = torch.tensor([1.28, -1.27, 0.11, 0.52])[:count]
    config = ao.QConfig(ao.default_observer, ao.MinMaxObserver.with_args(dtype=torch.quint8))
    module = observed(ao, module, x.dequantize(), qconfig=config)
    ours = qnn.PReLU.from_float(module).to(device)
    theirs = torch.ao.nn.quantized.PReLU.from_float(module)
    torch.testing.assert_close(ours.weight.cpu(), theirs.weight.dequantize())
    assert steps_apart(ours(as_ours(x, device)), theirs(x)) <= 1
    ours.set_weight(module.weight / 1000)
    assert sqnr(ours.weight, module.weight / 1000) > 40


@pytest.mark.parametrize("module", [qnn.ReLU6(inplace=True), qnn.LeakyReLU(0.07, 9, 0.5, inplace=True)], ids=str)
def test_inplace(ao, module):
    theirs = torch.quantize_per_tensor(torch.randn(40) * 5, 0.1, 3, torch.qint8)
    ours, expected = as_ours(theirs, "cpu"), type(module)(*([0.07, 9, 0.5] if hasattr(module, "scale") else []))(theirs)
    held = ours.codes
    assert module(ours) is ours
    assert torch.equal(held, expected.codes)
    module(theirs)
    assert steps_apart(expected, theirs) == steps_apart(ours, theirs) == 0


X = QTensor(torch.zeros(2, 3, dtype=torch.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qnn.ELU(-1.0, 0), "the scale of ELU is -1.0"),
        (lambda: qnn.ELU(1.0, 200)(X), "zero_point is 200"),
        (lambda: qnn.ELU(1.0, 0)(torch.zeros(2)), "ELU takes a QTensor"),
        (lambda: qnn.ELU.from_float(nn.ELU()), "no observer.*pass scale"),
        (lambda: qnn.ELU.from_float(nn.ReLU(), 1.0), "made from an nn.ELU"),
        (lambda: qnn.Softmax(2)(X), "dim=2"),
        (lambda: qnn.PReLU(1.0, 0, 4)(X), "4 slopes"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TritonqError, match=message):
        call()


def test_an_observer_that_saw_nothing_is_refused(ao):
    module = nn.ELU()
    module.activation_post_process = ao.default_observer()
    with pytest.raises(TritonqError, match="has seen no data"):
        qnn.ELU.from_float(module)
