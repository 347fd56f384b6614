"""All of a record's text counts and none of its markup, or an error says why not."""

import json

import pandas as pd
import pytest
import torch

import tritonq
from tests import models
from tests.conversion.test_text import TOKENIZER, make_tokenizer, multipliers, read
from tritonq.calibration.records import Chat, documents_in
from tritonq.calibration.text import windows

SYSTEM, ASK, REPLY, OTHER = (
    {"role": role, "content": text}
    for role, text in (("system", "S"), ("user", "Q"), ("assistant", "A"), ("assistant", "B"))
)
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SENTENCE = "This is the rest of it."


def documents(record, *fields):
    return [document for _, document in documents_in(record, "the record", fields) if document]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "response": "A"}, ["Q\nA"]),
        ({"prompt": "Q", "completion": "A"}, ["QA"]),
        ({"output": "A", "input": "I", "instruction": "Q"}, ["Q\nI\nA"]),
        ({"instruction": "Q", "input": "", "output": "A"}, ["Q\nA"]),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "## Q ## I ## A"}, ["## Q ## I ## A"]),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "open qa"}, ["Q\nC\nA"]),
        ({"id": "x7", "system_prompt": "S", "question": "Q", "response": "A"}, ["S\nQ\nA"]),
        ({"question": "A or B?", "answer": "A"}, ["A or B?\nA"]),
        ({"question": "Q", "choices": ["A", "B"], "answer": 0, "subject": "law"}, ["Q\nA\nB\n0"]),
        ({"question": "Q", "choices": [3, 4], "answer": 1}, ["Q\n3\n4\n1"]),
        ({"prompt": [5, 6], "completion": [7]}, [[5, 6, 7]]),
        ({"prompt": "Q", "completion": '[{"role": "cook"}]'}, ['Q[{"role": "cook"}]']),
        ({"prompt": json.dumps([ASK]), "completion": json.dumps([REPLY])}, [Chat([ASK, REPLY])]),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [4]}}, ["C\nQ", "A"]),
        ({"title": "T", "text": "T is", "url": "a.b/c", "meta": {"note": SENTENCE}, "mood": "good"}, ["T\nT is"]),
        ({" Text": "T", "Unnamed: 0": "5", "prompt": float("nan")}, ["T"]),
        ({"text": ["T", "U"]}, ["T", "U"]),
        ([{"content": "T"}, {"content": "U"}], ["T", "U"]),
        ({"role": "prompter", "text": "T"}, ["T"]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, ["Q\nA", "Q\nB"]),
        ({"system": "S", "conversations": SHAREGPT}, [Chat([SYSTEM, ASK, REPLY])]),
        ({"system": "S", "messages": [SYSTEM, ASK]}, [Chat([SYSTEM, ASK])]),
        ({"messages": [ASK], "response": "A"}, [Chat([ASK, REPLY])]),
        ({"prompt": "Q", "prompt_id": "7f", "messages": [ASK, REPLY], "text": "<u>Q<a>A"}, [Chat([ASK, REPLY])]),
        ({"messages": '[{"role": "user", "content": "Q"}]', "tools": '[{"a": 1}]'}, [Chat([ASK], [{"a": 1}])]),
        (
            {"prompt": "Q", "chosen": [ASK, REPLY], "rejected": [ASK, OTHER], "messages": [ASK, REPLY]},
            [Chat([ASK, REPLY]), Chat([ASK, OTHER])],
        ),
    ],
)
def test_a_common_record_is_taken_whole(record, expected):
    assert documents(record) == expected


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "Q", "retort": "A"}, "retort"),
        ({"task": SENTENCE, "response": "A"}, "task"),
        ({"text": "T", "abstract": SENTENCE}, "abstract"),
        ({"text": "T", "zh": "这是这条记录的其余部分"}, "zh"),
        ({"instruction": "Q", "output": "A", "history": [[SENTENCE, "Yes."]]}, "history"),
        ({"query": "Q", "answers": "A", "tools": SENTENCE}, "tools"),
        ({"en": "T", "de": "U"}, "de"),
    ],
)
def test_text_that_has_no_place_is_an_error_that_lists_the_fields(record, name):
    with pytest.raises(tritonq.TritonqError, match="text_fields") as caught:
        documents(record)
    assert f"its fields are {list(record)}" in str(caught.value)
    assert documents(record, name)


def test_a_part_of_a_message_that_would_be_left_out_is_an_error():
    with pytest.raises(tritonq.TritonqError, match=r"its fields are \['type', 'thinking'\]"):
        documents([{"role": "assistant", "content": [{"type": "thinking", "thinking": SENTENCE}]}])


def test_a_list_of_files_is_not_taken_for_text(tmp_path):
    (path := tmp_path / "a.txt").write_text("w5 w6")
    for data in ([path], (str(path), str(path))):
        with pytest.raises(tritonq.TritonqError, match="a list of files"):
            read(models.llama(), data)


def test_named_fields_are_joined_in_their_order():
    record = {"role": "R", "pair": {"en": "E", "de": "D"}, "text": "T", "turns": SHAREGPT, "system": "S"}
    assert documents([record], "pair.de", "role") == ["D\nR"]
    assert documents(record, "system", "turns") == [Chat([SYSTEM, ASK, REPLY])]
    assert documents({"data": [{"text": "T"}, {"text": "U"}]}, "data") == ["T", "U"]
    with pytest.raises(tritonq.TritonqError, match=r"no field 'fr'; its fields are \['en', 'de'\]"):
        documents(record, "pair.fr")


def test_convert_takes_named_fields_and_a_data_frame():
    model, frame = models.llama(), pd.DataFrame({"ask": ["w5 w6", "w9"], "said": ["w7", None]})
    expected = multipliers(model, ["w5 w6 w7", "w9"], tokenizer=TOKENIZER)
    assert torch.equal(multipliers(model, frame, tokenizer=TOKENIZER, text_fields=["ask", "said"]), expected)
    assert read(model, frame.set_axis(["prompt", "response"], axis=1)) == [[3, 5, 6, 7], [3, 9]]
    for data, fields in ((frame, []), (frame, [5]), (None, "ask")):
        with pytest.raises(tritonq.TritonqError, match="text_fields"):
            tritonq.convert(model, calibration=data, text_fields=fields)


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        ("w8 {{ m.content }}", [3, 8, 20, 9, 21]),
        ("", [3, 9, 20, 21]),
        ("{{ raise_exception('no system') }}", [3, 9, 20, 21]),
    ],
)
def test_a_system_message_counts_whatever_the_template_does_with_it(system, expected):
    user = "{% elif m.role == 'user' %}w9 {{ m.content }}"
    tokenizer = make_tokenizer(
        "{% for m in messages %}{% if m.role == 'system' %}" + system + user + "{% endif %} {% endfor %}"
    )
    record = {"system": "w20", "conversations": [{"from": "human", "value": "w21"}]}
    assert windows(tokenizer, [("it", record)], 1, 9)[0].tolist() == [expected]
    record["conversations"].append({"from": "judge", "value": "w22"})
    with pytest.raises(tritonq.TritonqError, match="role 'judge', which the chat template leaves out"):
        windows(tokenizer, [("it", record)], 1, 9)
