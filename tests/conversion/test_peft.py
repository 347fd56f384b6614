import copy
import pickle

import peft
import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.nn.layer import int8_layers

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TARGETS = {models.llama: ["q_proj", "down_proj"], models.gpt2: ["c_attn", "c_proj"]}


def adapted(model, targets):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)).eval()


@pytest.fixture(
    params=[(build, order) for build in TARGETS for order in ("before", "after")], ids=lambda p: p[0].__name__ + p[1]
)
def pair(request):
    """A float model with LoRA, and an int8 one that got the same LoRA before or after its conversion."""
    build, order = request.param
    model, targets = build(), TARGETS[build]
    original = adapted(copy.deepcopy(model), targets)
    if order == "before":
        return original, tritonq.convert(adapted(model, targets), calibration=[models.tokens()])
    return original, adapted(tritonq.convert(model), targets)


@torch.no_grad()
def test_lora_changes_the_output_and_can_be_disabled(pair):
    (original, model), ids = pair, models.tokens()
    with original.disable_adapter(), model.disable_adapter():
        plain = original(ids).logits
        assert sqnr(model(ids).logits, plain) > 33
    assert sqnr(model(ids).logits, original(ids).logits) > 30
    assert sqnr(model(ids).logits, plain) < 15
    rows = tritonq.report(model).to_frame()
    assert set(rows[rows.name.str.contains("lora_")].status) == {"float"}
    assert set(rows[rows.name.str.contains("base_layer")].status) == {"int8"}


def test_lora_trains(pair):
    ids = models.tokens()
    for model in pair:
        model(ids, labels=ids).loss.backward()
    expected, actual = (torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]) for model in pair)
    assert sqnr(actual, expected) > 25


@pytest.mark.parametrize("safe", [False, True])
@torch.no_grad()
def test_pefts_own_calls_merge_and_unmerge(pair, safe):
    model, ids = pair[1], models.tokens()
    expected = model(ids).logits
    model.merge_adapter(safe_merge=safe)
    merged = model(ids).logits
    model.unmerge_adapter()
    assert torch.equal(model(ids).logits, expected)
    assert sqnr(model.merge_and_unload(safe_merge=safe)(ids).logits, expected) > 30
    assert sqnr(merged, expected) > 30


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "llama"])
def test_a_classifier_trains_with_lora_and_takes_an_adapter_that_was_trained_in_float(kind, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 96}
    config = transformers.AutoConfig.for_model(kind, vocab_size=models.VOCABULARY, pad_token_id=0, **sizes)
    original, ids = transformers.AutoModelForSequenceClassification.from_config(config).eval(), models.tokens()
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")

    def trained(model):
        model = peft.get_peft_model(model, copy.deepcopy(lora))
        model(ids, labels=torch.tensor([0, 1])).loss.backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
        return model, {name for name, parameter in model.named_parameters() if parameter.grad is not None}

    expected, names = trained(copy.deepcopy(original))
    assert any("modules_to_save" in name for name in names)
    assert trained(tritonq.convert(copy.deepcopy(original)))[1] == names
    expected.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(tritonq.convert(original), tmp_path)
    assert sqnr(model(ids).logits, expected(ids).logits) > 25


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize(
    ("build", "saved"),
    [(models.llama, "down_proj"), (models.llama, "mlp"), (models.llama, "embed_tokens"), (models.gpt2, "c_fc")],
)
def test_an_int8_module_in_modules_to_save_trains_as_the_float_one_does(build, saved, tmp_path):
    original, ids = build(), models.tokens()
    base = tritonq.convert(copy.deepcopy(original), embeddings=saved == "embed_tokens")
    config = peft.LoraConfig(target_modules=TARGETS[build][:1], modules_to_save=[saved])
    expected, model = (peft.get_peft_model(copy.deepcopy(each), copy.deepcopy(config)) for each in (original, base))
    for each in (expected, model):
        each.eval()(ids, labels=ids).loss.backward()
    assert gradients(model).keys() == gradients(expected).keys()
    name = next(name for name in gradients(model) if "modules_to_save" in name)
    assert sqnr(gradients(model)[name], gradients(expected)[name]) > 25

    torch.optim.SGD(model.parameters(), 1).step()
    with torch.no_grad():
        trained = model(ids).logits
        with model.disable_adapter():
            assert sqnr(model(ids).logits, base(ids).logits) > 35 > 25 > sqnr(trained, base(ids).logits)
        model.save_pretrained(tmp_path, save_embedding_layers=False)
        assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits, trained)
        assert sqnr(tritonq.merge_lora(model)(ids).logits, trained) > 30


def test_modules_to_save_refuses_a_module_without_a_float_form():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), tritonq.nn.LinearReLU(8, 8))
    with pytest.raises(tritonq.TritonqError, match="LinearReLU, which has no float form"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))


def test_an_adapter_leaves_the_layers_as_they_were_even_if_it_is_refused():
    model = tritonq.convert(models.gpt2())
    before = [(type(layer), layer.weight.shape) for layer in int8_layers(model).values()]
    with pytest.raises((ValueError, TypeError), match="Conv1D"):  # as on the float model
        peft.get_peft_model(model, peft.LoHaConfig(target_modules=["c_fc"]))
    model = adapted(model, ["c_fc"])
    assert model.peft_config["default"].fan_in_fan_out
    assert [(type(layer), layer.weight.shape) for layer in int8_layers(model).values()] == before


@pytest.mark.filterwarnings("ignore:the weight of")
@torch.no_grad()
def test_an_older_pickle_of_dora_that_took_a_transposed_layer_for_a_plain_one():
    config = peft.LoraConfig(r=4, target_modules=["c_proj"], use_dora=True, init_lora_weights=False)
    model, ids = peft.get_peft_model(tritonq.convert(models.gpt2()), config).eval(), models.tokens()
    expected = model(ids).logits
    for module in model.modules():
        if hasattr(module, "fan_in_fan_out"):
            module.fan_in_fan_out = False
        if hasattr(module, "base_layer"):
            module.base_layer._has_adapter = True
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, expected)


@pytest.mark.filterwarnings("ignore:the weight of")
@pytest.mark.parametrize("build", TARGETS)
@torch.no_grad()
def test_dora_added_after_convert_reads_the_weight_the_right_way_round(build):
    def with_dora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=TARGETS[build], use_dora=True, init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    model, ids = build(), models.tokens()
    expected = with_dora(copy.deepcopy(model))(ids).logits
    assert sqnr(with_dora(tritonq.convert(model))(ids).logits, expected) > 30


@pytest.mark.parametrize("kind", [torch.nn.Conv1d, torch.nn.Conv2d])
@torch.no_grad()
def test_lora_can_be_added_to_a_converted_convolution(kind):
    model = torch.nn.Sequential(kind(64, 32, 3, padding=1), torch.nn.ReLU())
    x, original = torch.randn(2, 64, *[5] * len(model[0].stride)), adapted(copy.deepcopy(model), ["0"])
    model = adapted(tritonq.convert(model), ["0"])
    model.add_adapter("second", peft.LoraConfig(target_modules=["0"]))
    assert sqnr(pickle.loads(pickle.dumps(model))(x), original(x)) > 33
