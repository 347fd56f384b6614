import copy
import itertools
import json

import pytest
import tokenizers
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import tritonq
from tests import models
from tritonq.calibration.files import read_text
from tritonq.calibration.inputs import model_inputs
from tritonq.calibration.text import read_windows, windows

TEMPLATE = "{% for m in messages %}{{ {'user': 'w3', 'assistant': 'w4'}[m.role] + ' ' + m.content }} w2 {% endfor %}"
CHAT = [{"role": "user", "content": "w10 w11"}, {"role": "assistant", "content": "w12"}]
IDS = [3, 10, 11, 2, 4, 12, 2]
PLAIN = "w10 w11 w2 w4 w12 w2"  # the tokenizer puts w3 in front


def make_tokenizer(template=TEMPLATE):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(single="w3 $A", special_tokens=[("w3", 3)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


TOKENIZER = make_tokenizer()

RECORDS = [
    PLAIN,
    CHAT,
    {"text": PLAIN, "id": 7},
    {"messages": CHAT, "text": None},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"prompt": "w10 w11 w2", "completion": " w4 w12 w2"},
    {"conversations": [{"from": "human", "value": "w10 w11"}, {"from": "gpt", "value": "w12"}]},
    [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w10 w11"}]}, CHAT[1]],
    {"input_ids": IDS, "label": 1},
    {"input_ids": [*IDS, 0, 0], "attention_mask": [1] * 7 + [0, 0]},
]


def multipliers(model, data, **options):
    state = tritonq.convert(copy.deepcopy(model), calibration=data, **options).state_dict()
    return torch.cat([own.flatten() for name, own in state.items() if name.endswith("multiplier")])


def read(model, data):
    """The texts in the batches, without their padding."""
    batches = model_inputs(model, data, TOKENIZER)
    return [
        ids[mask == 1].tolist()
        for own in batches
        for ids, mask in zip(own["input_ids"], own["attention_mask"], strict=True)
    ]


@pytest.mark.parametrize("record", RECORDS)
def test_every_kind_of_record_gives_its_tokens(tmp_path, record):
    (path := tmp_path / "data.jsonl").write_text(json.dumps(record))
    model = models.llama()
    assert read(model, [record]) == read(model, iter([record])) == read(model, path) == read(model, str(path)) == [IDS]


def test_text_calibrates_as_its_tokens_do_with_the_models_own_tokenizer(tmp_path):
    models.llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(tritonq.TritonqError, match="pass `tokenizer`"):
        tritonq.convert(model, calibration=[PLAIN])
    TOKENIZER.save_pretrained(tmp_path)
    expected = multipliers(model, [torch.tensor([IDS]), torch.tensor([[3, 20]])])
    torch.testing.assert_close(multipliers(model, [CHAT, "", "w20"]), expected)  # they share one padded batch
    torch.testing.assert_close(multipliers(model, [[PLAIN, "w20"]], tokenizer=tmp_path), expected)
    assert read(model, CHAT) == read(model, {"messages": CHAT}) == [IDS]


def test_a_data_set_is_read_only_as_far_as_it_is_needed():
    datasets, model = pytest.importorskip("datasets"), models.llama()
    for record in (RECORDS[2], RECORDS[3], RECORDS[-1]):
        table = datasets.Dataset.from_list([record] * 2)
        assert read(model, table) == read(model, table.to_iterable_dataset()) == [IDS] * 2
    assert read(model, table.with_format("torch")) == read(model, table.with_format("numpy")) == [IDS] * 2
    with pytest.raises(tritonq.TritonqError, match=r"splits \['train'\]"):
        read(model, datasets.DatasetDict(train=table))


@given(words=st.lists(st.integers(3, 9), min_size=1, max_size=40), length=st.integers(2, 9), count=st.integers(1, 9))
@example(words=[3, 3, 5, 6, 3, 7, 8, 9], length=3, count=9)
@pytest.mark.parametrize("form", ["text", "rendered", "chat", "chat without a start", "ids"])
def test_each_window_has_one_start_token(form, words, length, count):
    words = [*words, 5] if form != "ids" else [word + 1 for word in words]
    text, tokenizer = " ".join(f"w{word}" for word in words), TOKENIZER
    if form.startswith("chat"):
        tokenizer = make_tokenizer("w3 " * (form == "chat") + "{{ messages[0].content }}")
    record = {"text": text, "rendered": f"w3 {text}", "ids": [3, *words]}.get(form, [{"role": "user", "content": text}])
    found = [window[0].tolist() for window in windows(tokenizer, [("it", record)], count, length)]
    assert all(window[0] == 3 != window[1] and len(window) <= length for window in found)
    read_words = [word for window in found for word in window if word != 3]
    wanted = [word for word in words if word != 3]
    assert read_words == (wanted if len(found) < count else wanted[: len(read_words)])
    assert all(len(window) == length for window in found[:-1])


def test_a_model_writes_its_own_text_after_the_start_token():
    texts = read(models.llama(), "self")
    assert {(text[0], len(text)) for text in texts} == {(3, 64)}


def test_endless_empty_records_are_refused():
    for record in ("", {"text": None}, [], [5]):
        with pytest.raises(tritonq.TritonqError, match="too short"):
            read(models.llama(), itertools.repeat(record))


def test_endless_text_is_cut_into_windows_that_fit_the_model():
    texts = read(models.llama(), itertools.repeat("w5 " * 99))
    assert (sum(map(len, texts)), max(map(len, texts))) == (32 * 64, 64)


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    lines=st.lists(st.sampled_from([*RECORDS, "", " \t"]), max_size=6),
    last=st.booleans(),
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path_factory, encoding, end, lines, last):
    lines = [line if line in ("", " \t") else json.dumps(line) for line in (*lines, CHAT)]
    (path := tmp_path_factory.getbasetemp() / "saved.JSONL").write_bytes(
        (end.join(lines) + end * last).encode(encoding)
    )
    found = [window[0].tolist() for window in read_windows(TOKENIZER, path, 8, 64)]
    assert found == [IDS] * sum(bool(line.strip()) for line in lines)


@pytest.mark.parametrize("end", ["", "\n", "\r\n\r\n \r\n"])
def test_how_a_plain_text_ends_makes_no_difference(tmp_path, end):
    (tmp_path / "text").write_bytes(f"One.\r\n\r\nTwo.{end}".encode())
    assert read_text(tmp_path / "text", 100) == "One.\n\nTwo."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "w5', "line 4 of .* is not one whole JSON value"),
        ('{"txt": "w5"}', r"line 4 of .* none of the usual fields.*\['txt'\]"),
        ('{"text": 5}', "line 4 of .* holds 5"),
        ("null", "line 4 of .* holds None"),
        ('[{"role": "user"}]', "message 1 in line 4 of .* has no text"),
        ('{"messages": [{"role": "user", "content": "w5"}, "w6"]}', "message 2 in line 4 of .* has no role"),
        ('{"messages": [{"content": "w5"}]}', "message 1 in line 4 of .* has no role"),
        ('{"input_ids": [5, 99999999999999999999]}', "line 4 of .* holds 5"),
        ("{\"messages\": \"[{'role': 'user'}]\"}", "messages in line 4 of .* not written as JSON"),
        pytest.param("[" * 40 + "]" * 40, "nested over 32 levels", id="deep"),
        pytest.param("[" * 100_000, "line 4 of .* nested too deeply", id="deeper"),
        pytest.param("9" * 100_000, "line 4 of .* is not one whole JSON value", id="long number"),
    ],
)
def test_a_malformed_line_is_named_even_after_the_text_that_is_needed(tmp_path, line, message):
    (path := tmp_path / "data.jsonl").write_text(f'"{PLAIN}"\n\n"{PLAIN}"\n{line}\n')
    with pytest.raises(tritonq.TritonqError, match=message):
        read_windows(TOKENIZER, path, 1, 2)


@pytest.mark.parametrize(
    ("data", "tokenizer", "message"),
    [
        ([PLAIN], None, "names no tokenizer"),
        ([PLAIN], 5, "tokenizer cannot take calibration item 1"),
        ([PLAIN, CHAT], make_tokenizer(None), "item 2 is a chat, and the tokenizer has no chat template"),
        ([[{"role": "judge", "content": "w5"}]], TOKENIZER, "tokenizer cannot take calibration item 1"),
        (["", " "], TOKENIZER, "too short"),
        ([[5, 96]], None, "token id 96, and the model only 96 tokens"),
        ("missing.jsonl", TOKENIZER, "there is no file 'missing.jsonl'"),
    ],
)
def test_bad_text_leaves_the_model_as_it_was(data, tokenizer, message):
    with pytest.raises(tritonq.TritonqError, match=message):
        tritonq.convert(model := models.llama(), calibration=data, tokenizer=tokenizer)
    assert tritonq.report(model).coverage == 0


def test_a_model_of_the_users_own_gets_bare_ids():
    model = nn.Sequential(nn.Embedding(96, 64), nn.Linear(64, 8))
    assert torch.equal(multipliers(model, [CHAT], tokenizer=TOKENIZER), multipliers(model, torch.tensor([IDS])))


def whisper():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "decoder_start")} | {"eos_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=64, num_mel_bins=8, max_source_positions=10, max_target_positions=32, **sizes, **ids
    )
    config.begin_suppress_tokens = None
    return transformers.WhisperForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    ("build", "make_input"), [(models.t5, models.tokens), (whisper, lambda: torch.randn(2, 8, 20))]
)
@pytest.mark.filterwarnings("ignore:.*cannot be converted")
def test_an_encoder_decoder_calibrates_on_what_it_writes(build, make_input):
    model, x = build(), make_input()
    batch = {model.main_input_name: x}
    written = model.generate(**batch, max_new_tokens=5, return_dict_in_generate=True).sequences
    expected = multipliers(model, [batch | {"decoder_input_ids": written[:, :-1]}])
    torch.testing.assert_close(multipliers(model, [batch | {"max_new_tokens": 5}]), expected)
    assert multipliers(model, x).shape == expected.shape


@pytest.mark.filterwarnings("ignore:.*cannot be converted")
def test_the_rows_of_a_data_set_of_sounds_become_batches():
    datasets, model, x = pytest.importorskip("datasets"), whisper(), torch.randn(1, 8, 20)
    table = datasets.Dataset.from_dict({"input_features": x.tolist(), "file": ["a.wav"]})
    assert torch.equal(multipliers(model, table), multipliers(model, x))
