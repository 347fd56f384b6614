"""What code around the layers relied on while they were float."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr


class AsksForItsDtype(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.layer(x.to(next(self.parameters())))


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_module_with_no_float_parameter_left_still_tells_its_dtype(copied):
    model, x = nn.Sequential(AsksForItsDtype()), torch.randn(3, 64)
    expected, model = model(x), copied(tritonq.convert(model))
    assert sqnr(model(x), expected) > 35
    assert model.bfloat16()(x).dtype == torch.bfloat16
    assert not list(model.named_parameters())


def test_layers_with_no_float_parameter_do_not_look_tied():
    model = tritonq.convert(nn.Sequential(*(AsksForItsDtype() for _ in range(20))))
    assert len({id(next(own.layer.parameters())) for own in model}) == 20
    assert next(model.parameters()) is next(model.parameters())


@pytest.mark.parametrize("kind", ["llama", "gemma", "mixtral", "opt"])
@pytest.mark.parametrize("options", [{}, {"embeddings": True}, {"include": "*"}])
def test_int8_weights_are_counted_as_parameters(kind, options, tmp_path):
    def counts(model):
        return model.num_parameters(), model.base_model.num_parameters(exclude_embeddings=True)

    model = models.causal(kind, tie_word_embeddings="embeddings" in options)
    expected = counts(model)
    assert counts(tritonq.convert(model, **options)) == expected
    tritonq.save(model, tmp_path)
    assert counts(tritonq.load(tmp_path)) == expected
    assert counts(tritonq.dequantize(model)) == expected


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@given(lengths=st.lists(st.integers(1, 6), min_size=2, max_size=3), has_norm=st.booleans(), has_hole=st.booleans())
@torch.no_grad()
def test_an_encoder_gives_at_padded_positions_what_the_float_one_does(lengths, has_norm, has_hole):
    torch.manual_seed(0)
    layer, norm = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), nn.LayerNorm(64)
    norm.bias.normal_()
    model, x = nn.TransformerEncoder(layer, 2, norm if has_norm else None).eval(), torch.randn(len(lengths), 8, 64)
    padding = torch.arange(8) >= torch.tensor(lengths)[:, None]
    padding[0, 7] = not has_hole  # then float takes its ordinary path, and computes every position
    expected = model(x, src_key_padding_mask=padding)
    assert sqnr(tritonq.convert(model)(x, src_key_padding_mask=padding), expected) > 35


def test_the_reports_hint_about_the_head_does_what_it_says():
    model = tritonq.convert(models.llama())
    reason = tritonq.report(model).to_frame().set_index("name").reason["lm_head"]
    assert "a second `convert` with its name as `include`" in reason
    assert tritonq.report(tritonq.convert(model, include="lm_head")).coverage == 1


@pytest.mark.parametrize("kind", ["dbrx", "jetmoe"])
def test_experts_that_stay_float_say_which_kinds_convert(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_key_value_heads": 2, "kv_channels": 16}
    if kind == "dbrx":
        sizes = {"d_model": 64, "n_heads": 4, "n_layers": 1, "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64}}
        sizes["attn_config"] = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}
    config = transformers.AutoConfig.for_model(kind, vocab_size=models.VOCABULARY, **sizes)
    with pytest.warns(tritonq.TritonqWarning):
        model = tritonq.convert(transformers.AutoModelForCausalLM.from_config(config))
    reasons = tritonq.report(model).to_frame().query("status == 'float'").reason
    assert any(re.search(r"Expert.*; experts convert if .*nn\.Linear", reason) for reason in reasons)


@torch.no_grad()
def test_a_sentence_transformer_is_fused_as_the_model_within_is():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected, inner = model.encode(["A sentence."], convert_to_tensor=True), copy.deepcopy(model[0].auto_model)
    fusions = tritonq.report(tritonq.convert(model)).fusions
    assert len(fusions) == len(tritonq.report(tritonq.convert(inner)).fusions) > 0
    assert sqnr(model.encode(["A sentence."], convert_to_tensor=True), expected) > 20
