import copy
import io

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tests.support import sqnr
from tritonq.nn import Int8Embedding, Int8Linear


def bart():
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 64))
    }
    config = transformers.BartConfig(vocab_size=96, d_model=64, scale_embedding=True, **sizes)
    return transformers.BartForConditionalGeneration(config).eval()


def bert():
    config = transformers.BertConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    return transformers.BertForMaskedLM(config).eval()


TIED = {
    "llama": lambda: models.llama(tie_word_embeddings=True),
    "gemma": lambda: models.causal("gemma"),
    "gpt2": models.gpt2,
    "t5": models.t5,
    "bart": bart,
    "bert": bert,
}


def logits(model, ids):
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def is_one_copy(model):
    return model.get_output_embeddings().codes is model.get_input_embeddings().codes


def size_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@given(rows=st.integers(1, 40), width=st.integers(33, 200), rotate=st.booleans(), seed=st.integers(0, 99))
def test_a_lookup_gives_the_rows_of_the_dequantized_table(rows, width, rotate, seed):
    torch.manual_seed(seed)
    table, ids = nn.Embedding(rows, width, padding_idx=0), torch.randint(rows, (3, 5))
    int8 = tritonq.convert(copy.deepcopy(table), embeddings=True, rotate=rotate)
    torch.testing.assert_close(int8(ids), int8.weight.values_of()[ids])
    assert (int8(ids) - table(ids)).norm() <= 0.015 * table(ids).norm()
    assert not int8(torch.tensor(0)).any()
    assert int8(ids[:0]).shape == (0, 5, width)


@torch.no_grad()
def test_a_tied_model_runs_on_every_back_end(device):
    original, ids = TIED["llama"]().to(device), models.tokens(1, 4).to(device)
    model = tritonq.convert(copy.deepcopy(original), embeddings=True)
    assert is_one_copy(model)
    assert model.lm_head.multiplier is not None
    assert sqnr(model(ids).logits, original(ids).logits) > 30


@pytest.mark.parametrize("kind", TIED)
@torch.no_grad()
def test_tied_weights_stay_one_copy(tmp_path, kind):
    original, ids = TIED[kind](), models.tokens()
    model = tritonq.convert(copy.deepcopy(original), embeddings=True)
    assert sqnr(expected := logits(model, ids), logits(original, ids)) > 30
    assert sum(tensor.shape == (96, 64) for tensor in model.state_dict().values()) == 1
    model.tie_weights()
    tritonq.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    torch.save(model, pickled := io.BytesIO())
    filled, assigned = (tritonq.convert(TIED[kind](), embeddings=True, smooth=False) for _ in range(2))
    filled.load_state_dict(model.state_dict())
    assigned.load_state_dict(model.state_dict(), assign=True)
    others = [filled, assigned, copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]
    others += [tritonq.load(tmp_path / "ours"), tritonq.load(tmp_path / "ours", TIED[kind]())]
    others += [type(original).from_pretrained(tmp_path / name) for name in ("ours", "theirs")]
    for other in others:
        assert is_one_copy(other)
        assert torch.equal(logits(other, ids), expected)
    assert logits(model.bfloat16(), ids).dtype == torch.bfloat16
    assert is_one_copy(model.to("meta"))
    assert model.get_output_embeddings().codes.is_meta


@pytest.mark.parametrize("tied", [False, True])
def test_it_takes_at_most_52_percent_of_the_bf16_bytes(tied):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = models.llama(vocab_size=2048, num_hidden_layers=1, tie_word_embeddings=tied, **sizes).bfloat16()
    before = size_of(model)
    report = tritonq.report(tritonq.convert(model, embeddings=True))
    assert size_of(model) <= 0.52 * before
    assert report.coverage == 1
    assert report.to_frame().bytes.sum() == pytest.approx(size_of(model), rel=0.01)


@pytest.mark.parametrize(
    ("saved", "wanted"), [("AutoModel", "AutoModelForCausalLM"), ("AutoModelForCausalLM", "AutoModel")]
)
@torch.no_grad()
def test_a_checkpoint_loads_with_or_without_its_head(tmp_path, saved, wanted):
    original, ids = getattr(transformers, saved).from_config(TIED["llama"]().config).eval(), models.tokens()
    table = original.get_input_embeddings().weight.clone()
    tritonq.save(tritonq.convert(original, embeddings=True), tmp_path)
    model = getattr(transformers, wanted).from_pretrained(tmp_path)
    assert torch.equal(model.base_model(ids)[0], hidden := original.base_model(ids)[0])
    assert sqnr(model(ids)[0], hidden if wanted == "AutoModel" else hidden @ table.T) > 35


@torch.no_grad()
def test_a_float_state_dict_loads():
    model, other, ids = tritonq.convert(TIED["llama"](), embeddings=True), TIED["llama"](), models.tokens()
    model.load_state_dict(other.state_dict())
    assert sqnr(model(ids).logits, other(ids).logits) > 28


def test_only_the_option_converts_tables():
    default, every = (tritonq.convert(TIED["llama"](), include=include) for include in (None, "*"))
    assert type(default.lm_head) is nn.Linear
    assert type(default.model.embed_tokens) is type(every.model.embed_tokens) is nn.Embedding
    tritonq.convert(default, embeddings=True)
    assert (type(default.lm_head), type(default.model.embed_tokens)) == (Int8Linear, Int8Embedding)


class Shifted(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 1)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (lambda: Shifted(9, 64), "may compute something else"),
        (lambda: nn.Embedding(9, 64, max_norm=1), "max_norm"),
        (lambda: nn.Embedding(9, 8), "too short"),
    ],
)
def test_a_table_that_stays_float_is_reported(table, reason):
    model = tritonq.convert(nn.ModuleList([table(), nn.Linear(8, 8)]), embeddings=True)
    assert not isinstance(model[0], Int8Embedding)
    assert reason in tritonq.report(model).to_frame().reason[0]
    assert tritonq.report(model).coverage == 1


def test_a_table_stays_float_with_the_head_that_it_is_tied_to():
    model = tritonq.convert(TIED["llama"](), embeddings=True, exclude="lm_head")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "tied to lm_head" in tritonq.report(model).to_frame().reason[0]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(tritonq.TritonqError, match="cannot hold int8 embedding tables"):
        tritonq.convert(models.llama(), embeddings=True, format="compressed-tensors")
    model = tritonq.convert(models.t5(), embeddings=True)
    with pytest.raises(tritonq.TritonqError, match="takes int32 or int64 ids"):
        model.shared(torch.ones(3))
    with pytest.raises(IndexError):
        model.shared(torch.tensor([-1]))
    with pytest.raises(tritonq.TritonqError, match="save the whole model"):
        tritonq.save(model.encoder, tmp_path)


@torch.no_grad()
def test_a_table_compiles_whole_and_ignores_autocast():
    table, ids = tritonq.convert(nn.Embedding(96, 80), embeddings=True), models.tokens()
    expected = table(ids)
    torch.testing.assert_close(torch.compile(table, fullgraph=True, backend="aot_eager")(ids), expected)
    with torch.autocast("cpu"):
        assert torch.equal(table(ids), expected)
