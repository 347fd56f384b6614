import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import tritonq
from tests import models
from tests.support import sqnr
from tritonq import TritonqError, TritonqWarning
from tritonq.nn import Int8Linear


def int8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Linear)]


@pytest.mark.parametrize(("build", "count"), [(models.llama, 14), (models.gpt2, 8)])
@torch.no_grad()
def test_a_language_model_stays_close(device, build, count):
    model, ids = build().to(device), models.tokens().to(device)
    expected = model(ids).logits
    assert tritonq.convert(model) is model
    assert len(int8_names(model)) == count
    assert sqnr(model(ids).logits, expected) > 33
    assert model.generate(ids[:1], max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (1, 14)


def test_the_square_conv1d_is_transposed():
    model, x = models.gpt2(), torch.randn(9, 64)
    expected = model.transformer.h[0].attn.c_proj(x)
    assert sqnr(tritonq.convert(model).transformer.h[0].attn.c_proj(x), expected) > 38


def test_rotation_tames_an_outlier_channel():
    model, x = models.mlp(), torch.randn(64, 48)
    x[:, 3] *= 50
    model[0].weight.data[:, 3] /= 50
    plain, rotated = (tritonq.convert(copy.deepcopy(model), rotate=rotate) for rotate in (False, True))
    assert sqnr(rotated(x), model(x)) > sqnr(plain(x), model(x)) + 3


def test_a_parent_may_read_its_childs_dtype():
    model, ids = models.t5().half(), models.tokens()
    for name, module in model.named_modules():
        if name.endswith(".wo"):
            module.float()
    expected = model(ids, decoder_input_ids=ids).logits
    tritonq.convert(model)
    assert (model.dtype, model.device.type) == (torch.float16, "cpu")
    assert sqnr(model(ids, decoder_input_ids=ids).logits, expected) > 28


@torch.no_grad()
def test_the_encoder_fast_path_does_not_bypass_the_int8_layers():
    model, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), torch.randn(2, 5, 64)
    expected = model(x)
    assert tritonq.report(tritonq.convert(model)).coverage == 1
    assert sqnr(model(x), expected) > 35  # and no warning that a weight was dequantized


def test_a_bare_layer_converts_in_place():
    layer, x = nn.Linear(64, 8), torch.randn(4, 64)
    expected = layer(x)
    assert type(tritonq.convert(layer)) is type(layer) is Int8Linear
    assert sqnr(layer(x), expected) > 37


def test_one_layer_under_two_names_stays_one():
    layer = nn.Linear(16, 16)
    model = tritonq.convert(nn.Sequential(layer, nn.Sequential(layer)))
    assert isinstance(model[0], Int8Linear)
    assert model[0] is model[1][0]


def test_hooks_handles_and_attributes_carry_over():
    model, x = models.mlp(), torch.randn(3, 48)
    handle = model[2].register_forward_hook(lambda module, args, kwargs, out: out * 2, with_kwargs=True)
    model[2].role = "output"
    doubled = tritonq.convert(model)(x)
    handle.remove()
    assert torch.equal(doubled, model(x) * 2)
    assert (model[2].role, model[2].training) == ("output", False)


def test_each_float_weight_is_freed_before_the_next_but_one_converts(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    weights, alive, from_float = [weakref.ref(layer.weight) for layer in model], [], Int8Linear.with_scaling

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return from_float(*args, **kwargs)

    monkeypatch.setattr(Int8Linear, "with_scaling", counting)
    tritonq.convert(model, calibration=[torch.randn(2, 8)])
    assert alive[-5:] == [5, 4, 3, 2, 1]  # before that, each was built to measure its error
    assert not any(weight() for weight in weights)


@pytest.mark.parametrize(
    ("options", "count", "head"),
    [
        ({}, 14, False),
        ({"include": "*"}, 15, True),
        ({"include": ["lm_head"]}, 1, True),
        ({"include": ["*.mlp"], "exclude": ["*.down_proj"]}, 4, False),
        ({"exclude": "model.layers.0"}, 7, False),
    ],
)
def test_include_and_exclude(options, count, head):
    model = models.llama(tie_word_embeddings=True)
    embedding = model.model.embed_tokens.weight.clone()
    names = int8_names(tritonq.convert(model, **options))
    assert (len(names), "lm_head" in names) == (count, head)
    assert torch.equal(model.model.embed_tokens.weight, embedding)


def test_a_second_call_converts_the_rest():
    model = tritonq.convert(models.mlp(), exclude="2")
    first = model[0]
    assert int8_names(tritonq.convert(model)) == ["0", "2"]
    assert model[0] is first


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Untransposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


class Switchable(nn.Linear):
    def forward(self, x, doubled=False):
        return x @ self.weight.T + self.bias + (x if doubled else x - x)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(x @ self.weight.T + self.bias, training=self.training)


class Standardizing(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def patched():
    layer = nn.Linear(8, 8)
    layer.forward = torch.zeros_like
    return layer


def tied():
    table, layer = nn.Embedding(8, 8), nn.Linear(8, 8)
    layer.weight = table.weight
    return nn.Sequential(table, layer)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubling(8, 8), "subclass of Linear"),
        (lambda: Untransposed(8, 8), "subclass of Linear"),
        (lambda: Switchable(8, 8), "subclass of Linear"),
        (lambda: Noisy(8, 8), "subclass of Linear"),
        (patched, "patched on the instance"),
        (lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5), "pruned"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3)), "reparametrized"),
        (tied, "tied to 0.0"),
        (lambda: nn.Linear(8, 8, dtype=torch.float64), "torch.float64"),
        (lambda: nn.Linear(8, 8, device="meta"), "meta device"),
        (lambda: nn.Linear(140_000, 1), "overflow int32"),
        (lambda: nn.Conv3d(4, 4, 3), "no int8 version of Conv3d"),
        (lambda: Standardizing(8, 8, 3), "subclass of Conv2d"),
    ],
)
def test_a_layer_that_cannot_convert_stays_with_its_reason(build, reason):
    model = nn.Sequential(build(), nn.Linear(8, 8))
    with pytest.warns(TritonqWarning, match=reason):
        tritonq.convert(model)
    assert int8_names(model) == ["1"]
    assert reason in tritonq.report(model).to_frame().reason[0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "nothing to convert in ReLU: it has no float"),
        (nn.Sequential(nn.LazyLinear(4)), {}, "nothing to convert.*LazyLinear"),
        (models.mlp(), {"exclude": "*"}, "nothing to convert.*0 .matches `exclude`"),
        (models.mlp(), {"exclude": "fc"}, "pattern 'fc' matches no layer"),
        (models.mlp(), {"alpha": 0.3}, "no effect without"),
    ],
)
def test_warnings(model, options, message):
    with pytest.warns(TritonqWarning, match=message):
        tritonq.convert(model, **options)


def with_nan(x):
    x[0, 0] = float("nan")
    return x


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 1.5}, "alpha must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"alpha": "best"}, "alpha must be"),
        ({"activations": "fixed"}, "activations must be"),
        ({"activations": "static"}, "'static' needs `calibration`"),
        ({"min_sqnr": 20}, "min_sqnr needs `calibration`"),
        ({"min_sqnr": float("nan"), "calibration": [torch.randn(2, 48)]}, "min_sqnr must be"),
        ({"example_inputs": torch.randn(2, 47)}, "fails on example_inputs"),
        ({"calibration": "self"}, "needs a causal language model"),
        ({"calibration": "missing.pt"}, "cannot read maxima from missing.pt: No such file"),
        ({"calibration": {"0": torch.ones(47)}}, r"'0' must be a tensor of 48 values, not shape \[47\]"),
        ({"calibration": {"0": -torch.ones(48)}}, "finite and not negative"),
        ({"calibration": {"net.0": torch.ones(48)}}, "names like 'net.0', the model '0'"),
        ({"calibration": {"0": torch.ones(48)}, "activations": "static"}, "maxima are not enough"),
        ({"rotate": "yes"}, "rotate must be"),
        ({"include": ["fc*"]}, r"pattern 'fc\*' matches no layer"),
        ({"exclude": [nn.Linear]}, "takes layer names"),
        ({"calibration": iter([])}, "calibration is empty"),
        ({"calibration": "some text"}, "must be an iterable of model inputs"),
        ({"calibration": ["some text"]}, "batch 1 is a str"),
        ({"calibration": [torch.empty(0, 48)]}, "no calibration data reached"),
        ({"calibration": [torch.randn(2, 47)]}, "fails on calibration batch 1"),
        (
            {"calibration": [torch.randn(2, 48), with_nan(torch.randn(2, 48))]},
            "batch 2 gives layer '0' an input with NaN",
        ),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    model = models.mlp().train()
    before = copy.deepcopy(model)
    with pytest.raises(TritonqError, match=message):
        tritonq.convert(model, **options)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for module, original in zip(model.modules(), before.modules(), strict=True):
        assert (vars(module).keys(), module.training) == (vars(original).keys(), True)
        assert not module._forward_pre_hooks


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_weight_that_is_not_finite_stops_everything(value):
    model = models.mlp()
    model[2].weight.data[3, 5] = value
    with pytest.raises(ValueError, match="layer '2' holds NaN or infinity"):
        tritonq.convert(model)
    assert int8_names(model) == []


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.randn(2, 64), r"layer '0' takes 48 features, but got shape \[2, 64\]"),
        (torch.randn(2, 48).double(), "layer '0' takes float32, float16 or bfloat16"),
        (torch.empty(2, 48, device="meta"), "layer '0' is on cpu, but its input is on meta"),
    ],
)
def test_a_bad_input_names_the_layer(x, message):
    with pytest.raises(TritonqError, match=message):
        tritonq.convert(models.mlp())(x)


def test_a_model_converted_in_inference_mode_works_outside_it():
    model, x = models.mlp(), torch.randn(3, 48)
    with torch.inference_mode():
        expected = tritonq.convert(model, calibration=[x])(x)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), expected)  # with gradients, GELU is PyTorch's


@pytest.mark.parametrize("step", ["with_scaling", "get_submodule"])
def test_an_interruption_leaves_a_model_that_runs_and_a_second_call_finishes_it(monkeypatch, step):
    shared, x = nn.Linear(16, 16), torch.randn(3, 16)
    model = nn.Sequential(nn.Linear(16, 16), shared, nn.Linear(16, 16), shared)
    expected, owner = tritonq.convert(copy.deepcopy(model))(x), Int8Linear if step == "with_scaling" else model
    calls, real = itertools.count(1), getattr(owner, step)

    def interrupted(*args, **kwargs):
        if next(calls) == 3:  # for get_submodule, that is between the two names of the shared layer
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        tritonq.convert(model)
    assert int8_names(model) == ["0", "1"]
    assert model[1] is model[3]
    assert sqnr(model(x), expected) > 35
    assert torch.equal(tritonq.convert(model)(x), expected)


def test_a_transformers_models_float_weights_are_freed_without_the_garbage_collector():
    model = models.llama()
    weights = [weakref.ref(weight) for name, weight in model.named_parameters() if "proj" in name]
    gc.disable()
    try:
        tritonq.convert(model, calibration=[models.tokens()], exclude="*.mlp", activations="static")
        tritonq.convert(model)
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


class Initialising(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.ones_(self.bias)


class Spelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("kind", [Initialising, Spelt])
def test_a_subclass_that_can_only_be_linear_converts(kind):
    model, x = nn.Sequential(kind(32, 32)), torch.randn(4, 32)
    expected = model(x)
    assert int8_names(tritonq.convert(model)) == ["0"]
    assert sqnr(model(x), expected) > 38


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_layer_that_is_also_in_a_plain_list_is_replaced_there(kind):
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    model.steps = kind(model[0])
    assert tritonq.convert(model).steps == kind(model[0])
    assert isinstance(model.steps[0], tritonq.nn.Int8Linear)
