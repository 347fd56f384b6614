import copy

import pytest
import torch
from torch import nn

import tritonq
from tests.support import kernels, sqnr
from tritonq.nn import MultiheadAttention

OPTIONS = [
    {},
    {"batch_first": True, "bias": False},
    {"kdim": 24, "vdim": 40},
    {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
]


def case(options, device="cpu"):
    module = nn.MultiheadAttention(64, 4, **options).to(device).eval()
    for name, parameter in module.named_parameters():
        if "proj" in name and "bias" in name:
            parameter.data.normal_(0, 0.1)
    inputs = [
        torch.randn(3, length, width, device=device) for length, width in ((5, 64), (7, module.kdim), (7, module.vdim))
    ]
    return module, [x if module.batch_first else x.transpose(0, 1) for x in inputs]


def masks(device):
    padding, some = torch.arange(7) >= torch.tensor([[7], [4], [1]]), torch.ones(5, 7, dtype=torch.bool).triu(1)
    every = [
        {},
        {"key_padding_mask": padding, "attn_mask": some, "average_attn_weights": False},
        {"attn_mask": torch.randn(12, 5, 7), "key_padding_mask": torch.randn(3, 7)},
        {"key_padding_mask": padding, "need_weights": False},
    ]
    return [
        {name: value.to(device) if torch.is_tensor(value) else value for name, value in each.items()} for each in every
    ]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("int8_attention", [False, True])
@torch.no_grad()
def test_it_computes_what_the_float_module_does(device, options, int8_attention):
    original, inputs = case(options, device)
    module = MultiheadAttention.from_float(original, int8_attention=int8_attention)
    unbatched = [x[0] if original.batch_first else x[:, 0] for x in inputs]
    for args, keywords in [*((inputs, each) for each in masks(device)), (unbatched, {})]:
        (actual, weights), (expected, wanted) = module(*args, **keywords), original(*args, **keywords)
        assert sqnr(actual, expected) > 32
        assert weights is None if wanted is None else sqnr(weights, wanted) > 35


@torch.no_grad()
def test_the_causal_hint():
    original, (x, _, _) = case({})
    keywords = {"attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(1), "is_causal": True, "need_weights": False}
    module = tritonq.convert(copy.deepcopy(original))
    assert sqnr(module(x, x, x, **keywords)[0], original(x, x, x, **keywords)[0]) > 35


@torch.no_grad()
def test_both_products_are_int8_unless_convert_made_it(kernel_device):
    original, inputs = case({}, kernel_device)
    assert kernels(lambda: MultiheadAttention.from_float(original)(*inputs)).count("bmm") == 2
    assert kernels(lambda: tritonq.convert(original)(*inputs)) == ["quantize", "decode"] * 4


@torch.no_grad()
def test_bias_k_and_bias_v_each_have_a_scale():
    original, inputs = case({"add_bias_kv": True})
    original.bias_k *= 1e-3
    original.bias_v *= 300
    for actual, expected in zip(MultiheadAttention.from_float(original)(*inputs), original(*inputs), strict=True):
        assert sqnr(actual, expected) > 33


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"kdim": 24, "vdim": 40, "add_zero_attn": True}], ids=str)
@torch.no_grad()
def test_from_an_observed_one_it_is_within_a_code_of_torch_ao(options):
    ao = pytest.importorskip("torch.ao.quantization")
    original, inputs = case(options)
    original.qconfig = ao.default_qconfig
    observed = torch.ao.nn.quantizable.MultiheadAttention.from_float(original)
    inputs = [torch.quantize_per_tensor(x.clamp(-2, 2), 2 / 63, 63, torch.quint8) for x in inputs]
    observed(*(x.dequantize() for x in inputs))
    actual = MultiheadAttention.from_float(observed)(*inputs)[0]
    expected = torch.ao.nn.quantized.MultiheadAttention.from_observed(observed)(*inputs)[0]
    assert actual.scale == pytest.approx(expected.q_scale())
    assert (actual.codes.int() - expected.int_repr().int()).abs().max() <= 1


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@torch.no_grad()
def test_a_float_state_dict_loads(options):
    (original, inputs), module = case(options), tritonq.convert(case(options)[0])
    module.load_state_dict(original.state_dict())
    assert torch.equal(module(*inputs)[0], tritonq.convert(original)(*inputs)[0])


def test_a_whole_transformer_converts_calibrates_and_trains():
    model, x = nn.Transformer(64, 4, 1, 1, 96, dropout=0, batch_first=True), torch.randn(2, 6, 64, requires_grad=True)
    upstream = torch.randn(2, 3, 64)
    expected = torch.autograd.grad(model(x, x[:, :3]), x, upstream)[0]
    report = tritonq.report(tritonq.convert(model, calibration=[(x, x[:, :3])], activations="static"))
    assert report.coverage == 1
    assert report.sqnr.min() > 30
    assert sqnr(torch.autograd.grad(model(x, x[:, :3]), x, upstream)[0], expected) > 20


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attn_mask": torch.zeros(7, 5)}, r"attn_mask has shape \[7, 5\]"),
        ({"key_padding_mask": torch.zeros(3, 7, dtype=torch.int64)}, "key_padding_mask is torch.int64"),
    ],
)
def test_a_bad_mask_is_named(keywords, message):
    original, inputs = case({})
    with pytest.raises(tritonq.TritonqError, match=message):
        MultiheadAttention.from_float(original)(*inputs, **keywords)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv"])
@pytest.mark.parametrize(("options", "name"), [({}, "in_proj_weight"), ({"kdim": 24}, "k_proj_weight")])
def test_a_state_dict_that_another_tool_has_quantized_is_refused(options, name, suffix):
    module, _ = case(options)
    state = module.state_dict() | {name + suffix: torch.tensor(1e-3)}
    with pytest.raises(tritonq.TritonqError, match="quantized by another tool"):
        MultiheadAttention.from_float(module).load_state_dict(state, strict=False)
