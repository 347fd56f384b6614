"""The same records give the same text in every format."""

import csv
import gzip
import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import tritonq
from tests import models
from tests.conversion.test_text import CHAT, IDS, read
from tritonq.calibration import files
from tritonq.calibration.records import Chat, documents_in

WRITERS = {
    "array.json": lambda frame, path: frame.to_json(path, orient="records"),
    "indented.json": lambda frame, path: frame.to_json(path, orient="records", indent=2, force_ascii=False),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "commas.csv": lambda frame, path: frame.to_csv(path),
    "excel.CSV": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "table.parquet": lambda frame, path: frame.to_parquet(path),
    "table.parquet.gzip": lambda frame, path: frame.to_parquet(path, compression="gzip"),
}
CELLS = st.text(' ,;\t|"\n\\é\u2028[]{}ab', max_size=8).map("{}x".format)


def texts(path, characters=1000):
    records = files.read_records(path, characters)
    return [text for label, record in records for _, text in documents_in(record, label)]


@pytest.mark.parametrize("name", WRITERS)
@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), gzipped=st.booleans())
def test_every_format_gives_the_text_and_no_markup(tmp_path_factory, name, rows, gzipped):
    WRITERS[name](pd.DataFrame(rows, columns=["prompt", "response"]), path := tmp_path_factory.getbasetemp() / name)
    if gzipped:
        content, path = gzip.compress(path.read_bytes()), path.with_name(f"{name}.gz")
        path.write_bytes(content)
    assert texts(path) == [f"{prompt}\n{response}" for prompt, response in rows]


def test_messages_of_mixed_shapes_come_from_parquet_as_messages(tmp_path):
    kind = pa.list_(pa.json_())
    column = pa.array([[json.dumps(turn) for turn in CHAT], None]).cast(kind)
    parquet.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == [Chat(CHAT), []]


def test_chats_come_from_parquet_and_from_a_saved_data_set(tmp_path):
    datasets, model = pytest.importorskip("datasets"), models.llama()
    table = datasets.Dataset.from_list([{"messages": CHAT}] * 2)
    table.to_parquet(tmp_path / "chats.parquet")
    datasets.DatasetDict(train=table).save_to_disk(tmp_path / "saved")
    assert read(model, tmp_path / "chats.parquet") == read(model, str(tmp_path / "saved" / "train")) == [IDS] * 2
    for folder, message in ((tmp_path / "saved", "has the splits .*train"), (tmp_path, "is a folder")):
        with pytest.raises(tritonq.TritonqError, match=message):
            read(model, folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("joined.jsonl", '\ufeff{"text": "T", "score": NaN}\n\ufeff{"text": "U"}\n'),
        ("jq.json", '{\n "text": "T"\n}\n{\n "text": "U"\n}'),
        ("joined.csv", "\ufeffid,text\n1,T\n\ufeffid,text\n2,U\n"),
        ("typed.csv", '\nid, Text \n\n1, "T"\n,\n2, U'),
        ("hint.csv", "sep=;\nid;text\n1;T\n2;U"),
        ("wide.csv", "text;;\nT;;\nU;;\n;;\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert texts(tmp_path / name) == ["T", "U"]


def test_a_single_column_is_never_split(tmp_path):
    (path := tmp_path / "one.csv").write_text('text\nT, U; V\n"W,\n""X"""\n')
    assert texts(path) == ["T, U; V", 'W,\n"X"']


def test_a_long_cell_is_read_and_the_limit_of_the_csv_module_stays(tmp_path):
    limit = csv.field_size_limit()
    (path := tmp_path / "long.csv").write_text("text\n" + "a" * (limit + 1))
    assert texts(path) == ["a" * (limit + 1)]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,T\n2,U, and V\n", "line 3 of .* has 3 cells"),
        ("a.csv", b'id,text\n1,"T\n2,U\n', "line 2 of .* is not a row of CSV"),
        ("a.csv", b"text,text\nT,U\n", "has 'text' twice"),
        ("a.csv", b"""prompt\n"[{'role': 'user', 'content': 'Q'}]\"""", "prompt in line 2 .* not written as JSON"),
        ("a.csv", b"1,T\n2,U\n", r"its fields are \['1', 'T'\]"),
        ("a.json", b'[\n {"text": "T"},\n {"text" "U"}\n]', "line 3 column 10"),
        ("a.json", b'[{"text": "T"}, {"txt": "U"}]', r"item 2 in line 1 of .*\['txt'\]"),
        ("a.parquet", b"text", "cannot read .*Parquet"),
        ("a.jsonl.gz", gzip.compress(b'"T"\n' * 99, mtime=0)[:-12], "cannot read .* ended before"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "The formats are"),
    ],
)
def test_a_bad_file_gives_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tritonq.TritonqError, match=message):
        texts(tmp_path / name)


@pytest.mark.parametrize("name", [name for name in WRITERS if "parquet" not in name])
def test_only_the_start_of_a_large_file_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "LONGEST_RECORD", 200)
    rows = [f"row\n{number}" for number in range(500)]
    WRITERS[name](pd.DataFrame({"id": 1, "text": rows}), tmp_path / name)
    found = texts(tmp_path / name, 300)
    assert 5 < len(found) < 50
    assert found == rows[: len(found)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "LONGEST_RECORD", 200)
    WRITERS[name](pd.DataFrame({"id": 1, "text": ["a" * 500]}), tmp_path / name)
    with pytest.raises(tritonq.TritonqError, match="over 200"):
        texts(tmp_path / name, 10)


def test_gzipped_parquet_is_unpacked_only_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TABLE_BYTES", 100)
    (path := tmp_path / "a.parquet.gz").write_bytes(gzip.compress(bytes(101)))
    with pytest.raises(tritonq.TritonqError, match="unpacks to over 100 bytes"):
        texts(path)


def test_only_the_start_of_a_large_parquet_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_TABLE_BYTES", 50_000)
    pd.DataFrame({"text": ["a" * 10_000] * 99}).to_parquet(path := tmp_path / "long.parquet")
    assert len(texts(path)) == 5
    pd.DataFrame([{"text": "T"} | dict.fromkeys("abcdefghi")] * 99).to_parquet(path := tmp_path / "wide.parquet")
    assert len(texts(path)) == 5


def test_a_huge_row_of_parquet_cannot_hide_among_small_ones(tmp_path):
    frame = pd.DataFrame({"text": ["a" * files.LONGEST_RECORD, *"bcd"]})
    frame.to_parquet(path := tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(tritonq.TritonqError, match="unpacks to over 1,000 times"):
        texts(path)
