import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests.support import IS_PRETEND, sqnr
from tritonq.nn import Int8Conv1d, Int8Conv2d

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

LAYERS = {
    "same, uneven": lambda: nn.Conv2d(8, 8, 4, padding="same"),
    "valid": lambda: nn.Conv2d(72, 40, 3, padding="valid", bias=False),
    "reflect": lambda: nn.Conv2d(8, 8, 3, padding=(0, 1), padding_mode="reflect"),
    "replicate": lambda: nn.Conv2d(8, 8, 3, padding=(0, 1), padding_mode="replicate"),
    "circular": lambda: nn.Conv2d(8, 8, (2, 3), padding="same", dilation=(3, 1), padding_mode="circular"),
    "groups": lambda: nn.Conv2d(12, 18, (3, 5), stride=(2, 1), dilation=(1, 2), groups=3),
    "depthwise": lambda: nn.Conv2d(4, 8, 3, padding=1, groups=4),
    "stem": lambda: nn.Conv2d(3, 16, 7, stride=2, padding=3),
    "1x1, strided": lambda: nn.Conv2d(64, 24, 1, stride=2),
    "1x1, padded": lambda: nn.Conv2d(64, 24, 1, stride=2, padding=1),
    "1-D": lambda: nn.Conv1d(40, 8, 5, stride=2, padding=2, dilation=2, padding_mode="reflect"),
}
layers = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)


def pair(build, device="cpu", **options):
    original = build().to(device)
    x = torch.randn(2, original.in_channels, *(9, 11)[-len(original.kernel_size) :], device=device)
    return original, (Int8Conv2d if isinstance(original, nn.Conv2d) else Int8Conv1d).from_float(original, **options), x


@layers
@torch.no_grad()
def test_it_matches_float_at_the_borders_too(device, build):
    original, layer, x = pair(build, device, multiplier=torch.rand(build().in_channels) / 2 + 0.75)
    actual, expected = layer(x), original(x)
    assert actual.stride() == expected.stride()
    assert sqnr(actual, expected) > 35
    assert (actual - expected).abs().max() < 0.05 * expected.abs().max()
    assert torch.equal(layer(x[1]), actual[1])
    assert layer(x[:0]).shape == expected[:0].shape


@layers
def test_gradients_pass_through(build):
    original, layer, x = pair(build, multiplier=torch.rand(build().in_channels) + 0.5)
    inputs, upstream = (x.requires_grad_(), *list(original.parameters())[1:]), torch.randn_like(original(x))
    actual, expected = (torch.autograd.grad(f(x), inputs, upstream) for f in (layer, original))
    assert min(map(sqnr, actual, expected)) > 35


@given(
    kernel=st.integers(1, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 3),
    dilation=st.integers(1, 2),
    groups=st.integers(1, 3),
    channels=st.sampled_from([1, 5, 33, 70]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
@torch.no_grad()
def test_any_options(device, kernel, stride, padding, dilation, groups, channels, mode):
    options = (kernel, stride, padding, dilation, groups, True, mode)
    original, layer, x = pair(lambda: nn.Conv2d(groups * channels, groups * 3, *options), device)
    assert sqnr(layer(x), original(x)) > 33


@torch.no_grad()
def test_each_group_has_its_own_scale(device):
    original, layer, x = pair(LAYERS["groups"], device)
    x *= torch.tensor([1.0, 1e3, 1e6], device=device).repeat_interleave(4)[:, None, None]
    assert min(map(sqnr, layer(x).chunk(3, 1), original(x).chunk(3, 1))) > 35


@pytest.mark.parametrize("name", ["valid", "1x1, strided"])
@pytest.mark.parametrize("input_scale", [None, 0.04])
@torch.no_grad()
def test_an_image_is_alone_with_its_size_and_its_nan(device, name, input_scale):
    _, layer, x = pair(LAYERS[name], device, input_scale=input_scale)
    spoilt = x[1].clone()
    spoilt[3, 4, 4] = float("nan")
    out = layer(torch.stack([x[0], 1000 * x[1], spoilt]))
    assert torch.equal(out[0], layer(x[0]))
    assert out.isnan().flatten(1).any(1).tolist() == [False, False, True]


@torch.no_grad()
def test_zeros_give_the_bias(device):
    original, layer, x = pair(LAYERS["reflect"], device)
    original.weight.zero_()
    for out in (layer(0 * x), Int8Conv2d.from_float(original)(x)):
        assert torch.equal(out, original(x))


@torch.no_grad()
def test_layouts(device):
    original, layer, x = pair(LAYERS["valid"], device)
    wide = torch.randn(3, 144, 11, 19, device=device)
    for view in (x.to(memory_format=torch.channels_last), wide[1:, ::2, :, 1::2], x.mT, x[:1].expand(2, -1, -1, -1)):
        assert torch.equal(layer(view), layer(view.contiguous()))
    assert layer(x.to(memory_format=torch.channels_last)).is_contiguous(memory_format=torch.channels_last)
    original, layer = (module.to(memory_format=torch.channels_last) for module in (original, layer))
    assert layer(x).stride() == original(x).stride() == Int8Conv2d.from_float(original)(x).stride()


@torch.no_grad()
def test_copies_casts_and_the_weight():
    original, layer, x = pair(LAYERS["groups"], multiplier=torch.rand(12) + 0.5)
    loaded = pair(LAYERS["groups"])[1]
    loaded.load_state_dict(layer.state_dict())
    assert all(torch.equal(other(x), layer(x)) for other in (pickle.loads(pickle.dumps(layer)), loaded))
    with pytest.warns(tritonq.TritonqWarning):
        assert sqnr(layer.weight.clone(), original.weight) > 38
    assert copy.deepcopy(layer).half()(x.half()).dtype == torch.float16


@pytest.mark.parametrize("grad", [False, True])
def test_it_compiles_whole_for_any_image(grad):
    _, layer, x = pair(LAYERS["reflect"])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        assert torch.equal(compiled(x), layer(x))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(compiled(other := torch.randn(3, 8, 14, 5)), layer(other))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 7, 9, 9), r"takes \[batch, 8, height"),
        ((9, 9), "takes"),
        ((8, 2, 9), "smaller than its window"),
        ((8, 9, 1), "reflect padding"),
    ],
)
def test_a_bad_input_is_named(shape, message):
    with pytest.raises(tritonq.TritonqError, match=message):
        pair(LAYERS["reflect"])[1](torch.randn(shape))


@torch.no_grad()
def test_the_last_image_past_two_billion_elements(cuda):
    layer = Int8Conv2d.from_float(nn.Conv2d(64, 64, 3, padding=1, device=cuda, dtype=torch.float16))
    shape = (2, 64, 8, 8) if IS_PRETEND else (130, 64, 512, 512)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.empty(shape, device=cuda, dtype=torch.float16, memory_format=layout).normal_()
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@torch.no_grad()
def test_the_rotation_does_not_pile_up_the_mean_of_a_positive_input(device):
    original, layer, x = pair(lambda: nn.Conv2d(128, 16, 3, bias=False), device)
    x = 1 + 0.1 * x
    assert sqnr(layer(x), original(x)) > 38
