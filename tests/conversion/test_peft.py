import copy

import peft
import pytest
import torch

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
