import copy

import peft
import pytest
import torch
import transformers

import tritonq
from tests import models
from tests.support import sqnr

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


@pytest.mark.filterwarnings("ignore:the weight of")
@pytest.mark.parametrize("safe", [False, True])
@torch.no_grad()
def test_merging_raises_and_loses_nothing(pair, safe):
    model, ids = pair[1], models.tokens()
    expected = model(ids).logits
    # On GPT-2, a safe merge can stumble over the transposed weight before it gets to the write.
    with pytest.raises((tritonq.TritonqError, RuntimeError), match=r"merge adapters into it|must match the size"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(ids).logits, expected)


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
        return model, {name for name, own in model.named_parameters() if own.grad is not None}

    expected, names = trained(copy.deepcopy(original))
    assert any("modules_to_save" in name for name in names)
    assert trained(tritonq.convert(copy.deepcopy(original)))[1] == names
    expected.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(tritonq.convert(original), tmp_path)
    assert sqnr(model(ids).logits, expected(ids).logits) > 25


def test_singling_out_an_int8_layer_for_training_warns():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.warns(tritonq.TritonqWarning, match="cannot be trained"):
        peft.get_peft_model(tritonq.convert(models.llama()), config)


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
    assert sqnr(adapted(tritonq.convert(model), ["0"])(x), original(x)) > 33
