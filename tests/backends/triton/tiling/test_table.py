import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import ROOT
from tritonq import TritonqError, TritonqWarning
from tritonq.backends.triton.tiling import lookup, table
from tritonq.backends.triton.tiling.configs import MatmulConfig, QuantizeConfig
from tritonq.backends.triton.tiling.gpu import KNOWN_GPUS
from tritonq.backends.triton.tiling.table import Entry
from tritonq.core.nesting import is_too_deep
from tritonq.tuning_problems import LayerProblem

VERSION_1 = (Path(__file__).parent / "table-v1.json").read_text()  # its times are made up
GPU = KNOWN_GPUS[90]._replace(name="Test GPU")
LAYER = LayerProblem(torch.device("cpu"), torch.bfloat16, 256, 1000, bias=True, smoothed=True)
MATMUL = Entry(LAYER.matmul_key(GPU, 3), MatmulConfig("decode", 16, 32, 256, 4, 5, 2), 1, 2, 4, 3)
QUANTIZE = Entry(LAYER.quantize_key(GPU, 300), QuantizeConfig(2, 512, 4), 1, 2)


@pytest.fixture
def path():
    lookup.user_table().parent.mkdir()
    return lookup.user_table()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_table_opens_whole(path, encoding):
    path.write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert [lookup.find(GPU, entry.key) for entry in (MATMUL, QUANTIZE)] == [MATMUL, QUANTIZE]


def test_an_entry_for_the_shared_kernel_of_earlier_releases_serves_the_matmul(path):
    config = MATMUL.config._replace(split_k=1)
    table.merge(
        path, [stored := MATMUL._replace(key=MATMUL.key._replace(op="shared", epilogue="parts=3+bias"), config=config)]
    )
    assert lookup.find(GPU, MATMUL.key) == MATMUL._replace(config=config)
    table.merge(path, [MATMUL])
    lookup.reload()
    assert lookup.find(GPU, MATMUL.key) == MATMUL
    assert table.read(path)[stored.key] == stored


def test_the_users_table_wins_over_a_shipped_one(path, tmp_path, monkeypatch):
    monkeypatch.setattr(lookup, "SHIPPED", tmp_path)
    table.merge(tmp_path / "shipped.json", [MATMUL, QUANTIZE])
    table.merge(path, [MATMUL._replace(best_us=0.5)])
    assert (lookup.find(GPU, MATMUL.key).best_us, lookup.find(GPU, QUANTIZE.key)) == (0.5, QUANTIZE)


@pytest.mark.parametrize("other", [GPU._replace(name="Test GPU 2"), GPU._replace(triton=(3, 6))])
def test_another_gpu_or_triton_misses_and_its_entries_stay(path, other):
    table.merge(path, [MATMUL])
    assert lookup.find(other, LAYER.matmul_key(other, 3)) is None
    table.merge(path, [MATMUL._replace(key=LAYER.matmul_key(other, 3))])
    assert len(table.read(path)) == 2


@pytest.mark.parametrize("kept", [0, 5, 60, 300, -3])
def test_a_truncated_table_is_a_miss_and_is_moved_aside_on_writing(path, kept):
    path.write_text(VERSION_1[:kept])
    with pytest.warns(TritonqWarning, match="not valid JSON"):
        assert lookup.find(GPU, MATMUL.key) is None
    with pytest.warns(TritonqWarning, match="moved it"):
        table.merge(path, [MATMUL])
    assert table.read(path) == {MATMUL.key: MATMUL}
    path.write_text(VERSION_1[:100])
    with pytest.warns(TritonqWarning, match="moved it"):
        table.merge(path, [MATMUL])
    assert [aside.read_text() for aside in sorted(path.parent.glob("*.damaged*"))] == [
        VERSION_1[:kept],
        VERSION_1[:100],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2"),
        ('{"hidden_size": 64}', "not a tritonq tuning table"),
        ("my notes", "not valid JSON"),
        pytest.param("[" * 10**6, "limit of 32 levels", id="deep"),
        pytest.param(VERSION_1.replace('"n": 256', '"n": ' + "[" * 30 + "]" * 30), "limit of 32", id="deep entry"),
        pytest.param('"\\' * 10**6, "not valid JSON", id="unclosed strings"),
        pytest.param(table._HEADER + "0," * 100_000 + "0]}", "limit of 100,000 entries", id="many entries"),
    ],
)
def test_a_file_that_is_not_ours_to_replace_is_left_alone(path, text, message):
    path.write_text(text)
    with pytest.warns(TritonqWarning, match=message):
        assert table.read(path) == {}
    with pytest.raises(TritonqError, match=message):
        table.merge(path, [MATMUL])
    assert path.read_text() == text


@pytest.mark.parametrize(("kind", "message"), [("pipe", "not a regular file"), ("huge", "limit of 16 MiB")])
def test_a_file_that_could_take_for_ever_is_refused_unread(path, kind, message):
    if kind == "pipe":
        os.mkfifo(path)
    else:
        path.touch(), os.truncate(path, 2**36)
    before = path.stat()
    with pytest.warns(TritonqWarning, match=message):
        assert table.read(path) == {}
    with pytest.raises(TritonqError, match=message):
        table.merge(path, [MATMUL])
    assert os.path.samestat(path.stat(), before)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ENTRIES"])
def test_a_table_is_never_written_too_large_to_be_read(path, monkeypatch, limit):
    table.merge(path, [MATMUL])
    monkeypatch.setattr(table, limit, path.stat().st_size if limit == "MAX_BYTES" else 1)
    with pytest.raises(TritonqError, match="outgrow the limit"):
        table.merge(path, [QUANTIZE])
    assert table.read(path) == {MATMUL.key: MATMUL}


@settings(max_examples=100)
@given(depth=st.integers(0, 40), text=st.text('[]{}"\\\n a'))
def test_only_real_nesting_counts_towards_the_limit(depth, text):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    assert is_too_deep(json.dumps(value), table.MAX_DEPTH) == (depth > table.MAX_DEPTH)


def test_a_link_in_the_place_of_the_draft_is_not_followed(path, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    Path(f"{path}.tmp").symlink_to(tmp_path / "notes")
    table.merge(path, [MATMUL])
    assert (table.read(path), (tmp_path / "notes").read_text()) == ({MATMUL.key: MATMUL}, "my notes")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"block_n": 32', '"block_n": 33'),
        ('"block_n": 32', '"block_n": "32"'),
        ('"block_n": 32', '"block_n": 32, "cluster": 2'),
        ('"decode"', '"future"'),
        ('"op": "matmul"', '"op": "future"'),
        ('"n": 256', '"n": [256]'),
        ('"layer_us": 4.0', '"layer_us": 0'),
    ],
)
def test_a_bad_entry_is_a_miss_and_survives_a_merge(path, old, new):
    path.write_text(VERSION_1.replace(old, new))
    with pytest.warns(TritonqWarning, match="1 unreadable"):
        assert table.read(path) == {QUANTIZE.key: QUANTIZE}
    table.merge(path, [QUANTIZE._replace(best_us=0.5)])
    assert new in path.read_text()


@pytest.mark.parametrize("change", [{"num_stages": 16, "block_k": 1024}, {"block_m": 8}])
def test_an_entry_that_cannot_serve_its_key_is_a_miss(path, change):
    table.merge(path, [MATMUL._replace(config=MATMUL.config._replace(**change))])
    with pytest.warns(TritonqWarning, match="does not fit"):
        assert lookup.find(GPU, MATMUL.key) is None


def test_a_failed_write_leaves_the_table_whole(path, monkeypatch):
    path.write_text(VERSION_1)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(TritonqError, match="No space left"):
        table.merge(path, [MATMUL._replace(best_us=0.5)])
    assert path.read_text() == VERSION_1
    assert not list(path.parent.glob("*.tmp"))


def test_four_processes_of_four_threads_lose_nothing(path):
    script = """
import sys, warnings
from concurrent.futures import ThreadPoolExecutor
from tests.backends.triton.tiling.test_table import MATMUL, lookup, table
warnings.simplefilter("error")
def write(n):
    entry = MATMUL._replace(key=MATMUL.key._replace(n=n))
    table.merge(lookup.user_table(), [entry])
    assert table.read(lookup.user_table())[entry.key] == entry
print(flush=True), input()
list(ThreadPoolExecutor(4).map(write, range(int(sys.argv[1]), 96, 4)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, str(i)], cwd=ROOT, **pipes) for i in range(4)]
    for process in processes:  # they start writing together
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    for process in processes:
        process.communicate()
        assert process.returncode == 0
    assert sorted(entry["n"] for entry in json.loads(path.read_text())["entries"]) == list(range(96))


def test_shipped_tables_were_measured_on_a_gpu_and_read_cleanly():
    assert lookup.SHIPPED.is_dir()
    for shipped in lookup.SHIPPED.glob("*.json"):
        assert all(key.gpu.startswith("NVIDIA") for key in table.read(shipped))
