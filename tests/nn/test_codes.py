"""The modules from codes to codes, beside torch.ao's for as long as torch has those."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests.support import codes, kernels, sqnr
from tritonq import QTensor, TritonqError
from tritonq import nn as qnn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(quantize_per|reduce_range|deprecated)")


@pytest.fixture
def ao():
    return pytest.importorskip("torch.ao.quantization")


def steps_apart(ours, theirs):
    assert (ours.scale, ours.zero_point) == (pytest.approx(theirs.q_scale()), theirs.q_zero_point())
    assert ours.codes.dtype == theirs.int_repr().dtype
    return (ours.codes.cpu().int() - theirs.int_repr().int()).abs().max()


def as_ours(x, device):
    return QTensor(x.int_repr().to(device), x.q_scale(), x.q_zero_point())


@given(scale=st.floats(1e-3, 10), zero_point=st.integers(0, 255), unsigned=st.booleans())
def test_quantize_rounds_to_even_and_saturates(device, scale, zero_point, unsigned):
    scale, shift, dtype = 2.0 ** round(scale - 5), 128 * (not unsigned), torch.uint8 if unsigned else torch.int8
    steps = torch.tensor([0.5, 1.5, -2.5, 0.6, 300, -300, float("inf"), float("nan")])
    q = QTensor.quantize((steps * scale).to(device), scale, zero_point - shift, dtype)
    expected = (torch.tensor([0, 2, -2, 1, 300, -300, 300, 0]) + zero_point).clamp(0, 255)
    assert (q.codes.cpu().tolist(), q.dtype, q.zero_point) == ((expected - shift).tolist(), dtype, zero_point - shift)
    assert torch.equal(QTensor(q.codes, q.scale, q.zero_point).dequantize().cpu(), (expected - zero_point) * scale)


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


def observed(ao, module, *inputs, qconfig=None):
    model = nn.Sequential(module).eval()
    model.qconfig = qconfig or ao.default_qconfig
    ao.prepare(model, inplace=True, allow_list={type(module)})(*inputs)
    return model[0]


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


def test_softmax_over_rows_longer_than_a_tile(kernel_device, monkeypatch):
    monkeypatch.setattr(tritonq.tuning.rules, "elements_in_a_tile", lambda *_: 64)
    x = QTensor(codes(3, 150).sort().values.to(kernel_device), 0.02, 7)
    assert (qnn.Softmax(-1, 2**-12, -128)(x).dequantize() - x.dequantize().softmax(-1)).abs().max() < 0.51 * 2**-12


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


@pytest.mark.parametrize("mode", ["identity", "relu", "sigmoid", "h_swish"])
@pytest.mark.parametrize("integer_bias", [False, True])
def test_batch_matmul_activation(device, mode, integer_bias):
    x, weight, bias = QTensor(codes(3, 21, 5), 0.02), QTensor(codes(3, 4, 21), 0.003), torch.randint(-9999, 9999, (4,))
    layer = qnn.BatchMatMulActivation(3, 21, 4, nonlinear_mode=mode).to(device)
    layer.set_weight_bias(weight, bias.int() if integer_bias else bias * 0.02 * 0.003)
    layer.scale = 0.03
    state, layer = layer.state_dict(), qnn.BatchMatMulActivation(3, 21, 4, nonlinear_mode=mode).to(device)
    layer.load_state_dict(state)
    y = (weight.codes.long() @ x.codes.long() + bias[:, None]).double() * 0.02 * 0.003
    y = {"identity": y, "relu": y.relu(), "sigmoid": y.sigmoid(), "h_swish": y * (y + 3).clamp(0, 6) / 6}[mode]
    assert (layer(x.to(device)).codes.cpu() - y.div(0.03).clamp(-128, 127)).abs().max() < 0.501


def test_the_nonlinear_mode_survives_every_constructor():
    module, x = nn.Module(), QTensor.quantize(torch.randn(2, 8, 3), 0.03)
    module.weight, module.bias, module.nonlinear_mode = nn.Parameter(torch.randn(2, 4, 8)), torch.randn(4), "relu"
    layer = copy.deepcopy(qnn.BatchMatMulActivation.from_float(module, 0.05, -128))
    assert layer.nonlinear_mode == "relu"
    assert sqnr(layer(x).dequantize(), (module.weight @ x.dequantize() + module.bias[:, None]).relu()) > 35


X = QTensor(torch.zeros(2, 3, dtype=torch.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QTensor(torch.zeros(2), 1.0), "codes is torch.float32"),
        (lambda: QTensor(X.codes, 0.0), "scale is 0.0"),
        (lambda: QTensor.quantize(torch.zeros(2), float("inf")), "scale is inf"),
        (lambda: QTensor.quantize(torch.zeros(2), 1.0, 200), "zero_point is 200.*-128 to 127"),
        (lambda: QTensor.quantize(torch.zeros(2), 1.0, 0, torch.int16), "dtype is torch.int16"),
        (lambda: qnn.ELU(-1.0, 0), "the scale of ELU is -1.0"),
        (lambda: qnn.ELU(1.0, 200)(X), "zero_point is 200"),
        (lambda: qnn.ELU(1.0, 0)(torch.zeros(2)), "ELU takes a QTensor"),
        (lambda: qnn.ELU.from_float(nn.ELU()), "no observer.*pass scale"),
        (lambda: qnn.ELU.from_float(nn.ReLU(), 1.0), "made from an nn.ELU"),
        (lambda: qnn.Softmax(2)(X), "dim=2"),
        (lambda: qnn.PReLU(1.0, 0, 4)(X), "4 slopes"),
        (lambda: qnn.LinearReLU(4, 4)(X), "takes 4 features"),
        (lambda: qnn.LinearReLU(4, 4, dtype=torch.float16), "dtype is torch.float16"),
        (lambda: qnn.LinearReLU(4, 4).set_weight_bias(X, None), r"takes a weight \[4, 4\]"),
        (lambda: qnn.LinearReLU(3, 2).set_weight_bias(X, torch.zeros(3)), "must hold 2 values"),
        (
            lambda: qnn.LinearReLU.from_float(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), 1.0),
            r"Sequential\(Linear, ReLU",
        ),
        (lambda: qnn.BatchMatMulActivation(1, 2, 3, nonlinear_mode="gelu"), "unknown nonlinear_mode 'gelu'"),
        (lambda: qnn.BatchMatMulActivation(1, 2, 3)(X), r"takes \[1, 2, N\]"),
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
