import copy
import gc
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.calibration.generated_text import generated_text


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.rare = (nn.Linear(32, 16) for _ in range(3))

    def forward(self, x, rare=False):
        return self.rare(x) if rare else self.left(x) + self.right(input=x)


def test_the_multiplier_is_smoothquants_over_all_batches_and_readers():
    model, data = Branches(), torch.randn(3, 10, 32)
    weight_peaks = torch.cat([model.left.weight, model.right.weight]).abs().amax(0)
    with pytest.warns(tritonq.TritonqWarning, match="never reached rare"):
        tritonq.convert(model, calibration=iter(data), alpha=0.7)
    torch.testing.assert_close(model.left.multiplier.abs(), weight_peaks**0.3 / data.abs().amax((0, 1)) ** 0.7)
    assert torch.equal(model.left.multiplier, model.right.multiplier)
    assert not model.rare.is_smoothed
    assert "never reached" in tritonq.report(model).to_frame().set_index("name").reason["rare"]


def test_a_llama_shares_within_qkv_and_within_gate_and_up(capsys):
    model, ids = models.llama(), models.tokens()
    expected = model(ids).logits
    tritonq.convert(model, calibration=[{"input_ids": models.tokens()} for _ in range(2)])
    rows = tritonq.report(model).to_frame().query("status == 'int8'")
    groups = [[name.split(".")[-1][0] for name in names] for _, names in rows.groupby("group", sort=False).name]
    assert groups == [["q", "k", "v"], ["o"], ["g", "u"], ["d"]] * 2
    assert (rows.alpha == 0.5).all()
    assert sqnr(model(ids).logits, expected) > 33
    assert "Calibrating: 100%" in capsys.readouterr().err


def test_layers_in_a_chain_share_nothing_though_their_inputs_reuse_memory():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
    tritonq.convert(model, calibration=[torch.randn(4, 8)] * 3)
    assert tritonq.report(model).to_frame().group.is_unique


@pytest.mark.parametrize("rotate", [False, True])
def test_smoothing_reaches_an_outlier_that_follows_no_norm(device, rotate):
    mlp, x = models.llama().model.layers[0].mlp.to(device), torch.randn(64, 64, device=device)
    mlp.up_proj.weight.data[7] *= 1000
    mlp.down_proj.weight.data[:, 7] /= 1000
    rough, smooth = (tritonq.convert(copy.deepcopy(mlp), calibration=data, rotate=rotate) for data in (None, x))
    assert sqnr(smooth.down_proj(hidden := mlp.up_proj(x)), mlp.down_proj(hidden)) > 35
    assert sqnr(rough.down_proj(hidden), mlp.down_proj(hidden)) < 20


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_zero_maxima_are_harmless(device, alpha):
    model, data = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8)).to(device), torch.randn(16, 64)
    model[0].weight.data[:, 1], model[0].weight.data[2], data[:, 3], data[4] = 0, 0, 0, 0
    model[1].weight.data.zero_()
    x = torch.randn(16, 64, device=device)  # the channel that calibration saw as zero wakes up
    expected = model[0](x)
    tritonq.convert(model, calibration=[data], alpha=alpha)
    assert sqnr(model[0](x), expected) > 35
    assert torch.equal(model[0](x * 0), model[0].bias.expand(16, 8))
    assert torch.equal(model(x), model[1].bias.expand(16, 8))


def test_every_form_of_data_gives_the_same_multiplier():
    model, x = models.mlp(), torch.randn(6, 48)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=6)
    forms = [[x], x, [(x,)], [{"input": x}], {"input": x}, loader, [torch.empty(0, 48), x, torch.empty(2, 0, 48)]]
    first, *others = (tritonq.convert(copy.deepcopy(model), calibration=data)[2].multiplier for data in forms)
    assert all(torch.equal(first, other) for other in others)


def test_calibration_leaves_modes_and_running_statistics_alone():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout().eval())
    tritonq.convert(model, calibration=[torch.randn(4, 8)])
    assert [module.training for module in model] == [True, True, False]
    assert model[1].num_batches_tracked == 0


def test_a_layer_under_two_names_is_calibrated_on_both_uses():
    layer, x = nn.Linear(16, 16), torch.randn(20, 16)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    peaks = torch.cat([x, layer(x).relu()]).abs().amax(0)
    torch.testing.assert_close(tritonq.convert(model, calibration=[x], alpha=1)[2].multiplier.abs(), 1 / peaks)


@given(seed=st.integers(0, 999))
def test_auto_beats_maxima_on_heavy_tailed_channels_that_it_has_not_seen(seed):
    torch.manual_seed(seed)
    layer, size, tail = nn.Linear(256, 64, bias=False), torch.randn(256).exp(), torch.rand(256) * 1.5
    data, x = (torch.randn(1024, 256) * size * (torch.randn(1024, 256) * tail).exp() for _ in range(2))
    auto, half = (tritonq.convert(copy.deepcopy(layer), calibration=[data], alpha=alpha) for alpha in ("auto", 0.5))
    assert sqnr(auto(x), layer(x)) > sqnr(half(x), layer(x))


@pytest.mark.parametrize("kind", ["llama", "opt", "mixtral"])
def test_padding_does_not_count(kind):
    model, ids = models.causal(kind), models.tokens(1, 12)
    padded = {"input_ids": torch.cat([ids, models.tokens(1, 20)], 1), "attention_mask": (torch.arange(32) < 12)[None]}
    plain, masked = (tritonq.convert(copy.deepcopy(model), calibration=[data]) for data in (ids, padded))
    for name, multiplier in plain.state_dict().items():
        if name.endswith("multiplier"):
            torch.testing.assert_close(masked.state_dict()[name], multiplier, rtol=1e-3, atol=0)


def test_memory_does_not_grow_with_the_data():
    def stream():
        for number in range(201):
            if number in (100, 200):
                alive.append(sum(type(item) is torch.Tensor and item.shape == (7, 48) for item in gc.get_objects()))
            yield torch.randn(7, 48)

    alive = []
    tritonq.convert(models.mlp(), calibration=stream(), activations="static")
    assert 0 < alive[0] == alive[1] < 40


def test_a_model_that_overwrites_its_input_spoils_neither_the_data_nor_the_later_passes():
    model, x = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(48, 8)), torch.randn(64, 48)
    before, safe = x.clone(), nn.Sequential(nn.LeakyReLU(0.5), copy.deepcopy(model[1]))
    for each in (model, safe):
        tritonq.convert(each, calibration=[x], activations="static")
    assert torch.equal(x, before)
    assert torch.equal(model[1].input_scale, safe[1].input_scale)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_self_calibration_is_repeatable_and_leaves_the_random_state_alone(kind):
    model, ids = models.causal(kind), models.tokens()
    state = torch.get_rng_state()
    first = tritonq.convert(copy.deepcopy(model), calibration="self")
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(tritonq.convert(copy.deepcopy(model), calibration="self")(ids).logits, first(ids).logits)
    assert tritonq.report(first).to_frame().query("status == 'int8'").sqnr.min() > 30


def test_sampled_text_follows_the_models_distribution():
    model = models.llama(max_position_embeddings=128)
    model.lm_head = nn.Linear(64, models.VOCABULARY)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-99)[10:13] = torch.tensor([0.6, 0.3, 0.1]).log()
    text = torch.cat([batch["input_ids"][:, 1:] for batch in generated_text(model)])
    assert (text.flatten().bincount()[10:] / text.numel()).tolist() == pytest.approx([0.6, 0.3, 0.1], abs=0.04)


def test_an_encoder_decoder_cannot_calibrate_itself():
    with pytest.raises(tritonq.TritonqError, match="needs a causal language model"):
        tritonq.convert(models.t5(), calibration="self")


def test_published_maxima_give_what_their_data_would(tmp_path):
    model, ids, maxima = models.llama(), models.tokens(), {}
    watched = copy.deepcopy(model)
    for name, layer in watched.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, args, name=name: maxima.update({name: args[0].abs().amax((0, 1))})
            )
    with torch.no_grad():
        watched(ids)
    torch.save(maxima, tmp_path / "llama.pt")
    expected = tritonq.convert(copy.deepcopy(model), calibration=[ids], alpha=0.5)
    for given_as in (maxima, tmp_path / "llama.pt", str(tmp_path / "llama.pt")):
        actual = tritonq.convert(copy.deepcopy(model), calibration=given_as)
        torch.testing.assert_close(actual.state_dict(), expected.state_dict())
        assert tritonq.report(actual).to_frame().group.equals(tritonq.report(expected).to_frame().group)


def test_a_file_of_maxima_runs_no_code(tmp_path):
    torch.save({"0": nn.Linear(2, 2)}, tmp_path / "module.pt")
    with pytest.raises(tritonq.TritonqError, match="not a dict of tensors"):
        tritonq.convert(models.mlp(), calibration=tmp_path / "module.pt")


@pytest.mark.parametrize("activations", ["dynamic", "static"])
@pytest.mark.parametrize("channels", [slice(3, 4), slice(None)], ids=["one channel", "all"])
def test_one_huge_first_token_does_not_ruin_the_rest(activations, channels):
    layer, x = nn.Linear(256, 64, bias=False), torch.randn(4, 64, 256)
    nn.init.normal_(layer.weight, std=0.05)  # uniform weights would do better unrotated
    spiked = x.clone()
    spiked[:, 0, channels] *= 1000
    calm, upset = (
        tritonq.convert(copy.deepcopy(layer), calibration=iter(data), activations=activations) for data in (x, spiked)
    )
    later = torch.randn(200, 256)
    assert sqnr(upset(later), layer(later)) > sqnr(calm(later), layer(later)) - 2
    if activations == "static":
        assert re.search(r"clips 1\.\d\d% of the calibration tokens", str(tritonq.report(upset)))
    else:
        assert sqnr(upset(spiked[:, 0]), layer(spiked[:, 0])) > 30


def test_a_huge_token_on_which_the_others_rest_is_not_clipped():
    class Sink(nn.Linear):
        def forward(self, x):
            return super().forward(x + x[:, :1] / 30)

    model, x = nn.Sequential(nn.Linear(256, 64, bias=False), Sink(64, 64)), torch.randn(4, 64, 256)
    x[:, 0, 3] = 1000
    expected = model(x)
    tritonq.convert(model, calibration=[x], activations="static", exclude="1")
    assert "clips" not in str(tritonq.report(model))
    assert sqnr(model(x)[:, 1:], expected[:, 1:]) > 25


def test_static_scales_are_fixed_shared_and_the_same_from_an_iterator(device):
    model, data = models.llama().to(device), [models.tokens().to(device) for _ in range(3)]
    listed, streamed = (
        tritonq.convert(copy.deepcopy(model), calibration=batches, activations="static")
        for batches in (data, iter(data))
    )
    torch.testing.assert_close(listed.state_dict(), streamed.state_dict(), rtol=0, atol=0)
    attention, x = listed.model.layers[0].self_attn, torch.randn(4, 64, device=device)
    assert attention.q_proj.input_scale == attention.v_proj.input_scale
    assert set(tritonq.report(listed).to_frame().query("status == 'int8'").activations) == {"static"}
    assert sqnr(listed(data[0]).logits, model(data[0]).logits) > 30
    assert not attention.q_proj(x * 1e-4).any()  # a scale for each token would have kept these


def test_a_layer_that_static_calibration_misses_stays_dynamic():
    model = Branches()
    with pytest.warns(tritonq.TritonqWarning, match="never reached rare.*static scales"):
        tritonq.convert(model, calibration=[torch.randn(9, 32)], activations="static")
    assert tritonq.report(model).to_frame().activations.tolist() == ["static", "static", "dynamic"]
