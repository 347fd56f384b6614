import copy

import pytest
import torch
from torch import nn

from tests.nn.torch_ao import DEPRECATIONS, as_ours, steps_apart
from tests.support import codes, kernels
from tritonq import QTensor, TritonqError
from tritonq import nn as qnn

pytestmark = DEPRECATIONS


FUSED = {"LinearReLU": nn.ReLU(), "LinearLeakyReLU": nn.LeakyReLU(0.2), "LinearTanh": nn.Tanh()}


def fused(name):
    return getattr(torch.ao.nn.intrinsic, name)(nn.Linear(70, 24), FUSED[name])


def theirs_on_onednn(build, x):
    """Only that engine has all three. Inputs of 7 bits keep it from saturating."""
    if "onednn" not in torch.backends.quantized.supported_engines:
        pytest.skip("this torch has no oneDNN engine")
    engine, torch.backends.quantized.engine = torch.backends.quantized.engine, "onednn"
    try:
        return build()(x)
    finally:
        torch.backends.quantized.engine = engine


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_fused_linear_from_an_observed_one(ao, device, name, per_channel):
    x = torch.quantize_per_tensor(torch.randn(2, 9, 70).clamp(-2, 2), 2 / 63, 63, torch.quint8)
    config = ao.default_per_channel_qconfig if per_channel else ao.default_qconfig
    module = fused(name).eval()
    module.qconfig, module[0].qconfig, module.activation_post_process = config, config, config.activation()
    module.activation_post_process(module(x.dequantize()))
    expected = theirs_on_onednn(lambda: getattr(torch.ao.nn.intrinsic.quantized, name).from_float(module), x)
    assert steps_apart(getattr(qnn, name).from_float(module).to(device)(as_ours(x, device)), expected) <= 1


def test_a_fused_linear_from_qat_and_from_a_reference(ao):
    x, module = (
        torch.quantize_per_tensor(torch.randn(9, 70).clamp(-2, 2), 2 / 63, 63, torch.quint8),
        fused("LinearReLU"),
    )
    module.qconfig = module[0].qconfig = ao.default_qat_qconfig
    trained = torch.ao.nn.intrinsic.qat.LinearReLU.from_float(module)
    trained.activation_post_process = module.qconfig.activation()
    trained.activation_post_process(trained(x.dequantize()))
    theirs = torch.ao.nn.intrinsic.quantized.LinearReLU
    assert (
        steps_apart(qnn.LinearReLU.from_float(trained)(x), theirs_on_onednn(lambda: theirs.from_float(trained), x)) <= 1
    )
    grid = {"qscheme": torch.per_tensor_affine, "dtype": torch.qint8, "scale": 0.002, "zero_point": 0}
    module[0] = torch.ao.nn.quantized.reference.Linear.from_float(module[0], grid)
    expected = theirs_on_onednn(lambda: theirs.from_reference(module, 0.02, 5), x)
    assert steps_apart(qnn.LinearReLU.from_reference(module, 0.02, 5)(x), expected) <= 1


def test_set_weight_bias_with_zero_points_on_both_sides(device):
    layer, bias = qnn.LinearLeakyReLU(75, 10, 0.3).to(device), torch.randn(10)
    weight, x = QTensor(codes(10, 75).view(torch.uint8), 0.002, 100), QTensor(codes(6, 75), 0.02, -30)
    layer.set_weight_bias(weight, bias)
    layer.scale, layer.zero_point = 0.05, -60
    expected = nn.functional.leaky_relu(x.dequantize() @ weight.dequantize().T + bias, 0.3)
    loaded = qnn.LinearLeakyReLU(75, 10, 0.3).to(device)
    loaded.load_state_dict(layer.state_dict())
    for each in (layer, loaded, copy.deepcopy(layer).half().float()):
        assert (each(x.to(device)).codes.cpu().int() - QTensor.quantize(expected, 0.05, -60).codes).abs().max() <= 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_each_module_is_one_launch(kernel_device, dtype):
    chain = nn.Sequential(qnn.LinearReLU(64, 32), qnn.ELU(0.1, 5), qnn.LinearTanh(32, 16), qnn.Softmax(-1, 0.01))
    x = QTensor.quantize(torch.randn(4, 64, device=kernel_device), 0.03, 9, dtype)
    assert kernels(lambda: chain.to(kernel_device)(x)) == ["decode", "activation", "decode", "softmax"]


def test_a_chain_compiles_whole():
    chain = nn.Sequential(
        qnn.LinearReLU.from_float(nn.Sequential(nn.Linear(64, 32), nn.ReLU()), 0.01), qnn.ELU(0.02, 5)
    )

    def run(x):
        return chain(QTensor.quantize(x, 0.03)).dequantize()

    assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x := torch.randn(4, 64)), run(x))


X = QTensor(torch.zeros(2, 3, dtype=torch.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qnn.LinearReLU(4, 4)(X), "takes 4 features"),
        (lambda: qnn.LinearReLU(4, 4, dtype=torch.float16), "dtype is torch.float16"),
        (lambda: qnn.LinearReLU(4, 4).set_weight_bias(X, None), r"takes a weight \[4, 4\]"),
        (lambda: qnn.LinearReLU(3, 2).set_weight_bias(X, torch.zeros(3)), "must hold 2 values"),
        (
            lambda: qnn.LinearReLU.from_float(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), 1.0),
            r"Sequential\(Linear, ReLU",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TritonqError, match=message):
        call()
