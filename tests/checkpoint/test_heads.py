import copy
import itertools

import pytest
import torch
import transformers

import tritonq
from tests import models

BERT = transformers.BertConfig(
    vocab_size=96, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
)
FAMILIES = [
    (lambda: copy.deepcopy(BERT), ["", "ForMaskedLM", "ForTokenClassification"]),
    (lambda: models.causal("mixtral", tie_word_embeddings=True).config, ["", "ForCausalLM"]),
]


@pytest.mark.parametrize(
    ("config", "saved", "wanted"),
    [(config, *pair) for config, heads in FAMILIES for pair in itertools.permutations(heads, 2)],
)
@torch.no_grad()
def test_from_pretrained_takes_the_base_model_under_any_head(tmp_path, config, saved, wanted):
    original, ids = getattr(transformers, f"AutoModel{saved}").from_config(config()).eval(), models.tokens()
    tritonq.save(tritonq.convert(original, calibration=[ids]), tmp_path)
    model = getattr(transformers, f"AutoModel{wanted}").from_pretrained(tmp_path)
    assert torch.equal(model.base_model(ids)[0], original.base_model(ids)[0])
    assert model(ids)[0].isfinite().all()
    assert any("share" in line for line in tritonq.report(model).fusions)
