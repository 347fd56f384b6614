"""A folder that is damaged, or that holds parts of two checkpoints, gives an error that names the file."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import tritonq
from tests import models
from tests.checkpoint.test_native import VERSION_1, Zoo, assert_refused, edit, saved, zoo
from tritonq import TritonqError
from tritonq.checkpoint import native

pytestmark = pytest.mark.usefixtures("no_grad")

LOADERS = (tritonq.load, AutoModelForCausalLM.from_pretrained)


def shard(folder):
    return min(folder.glob("[tm]*.safetensors"))


def edit_tensors(folder, change, keep_metadata=True):
    with safetensors.safe_open(shard(folder), "pt") as file:
        tensors, metadata = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()
    change(tensors)
    safetensors.torch.save_file(tensors, shard(folder), metadata if keep_metadata else None)


def declare_a_huge_tensor(folder):
    header = json.dumps({"x": {"dtype": "I8", "shape": [2**50], "data_offsets": [0, 2**50]}}).encode()
    shard(folder).write_bytes(len(header).to_bytes(8, "little") + header)


def declare_a_huge_multiplier(folder):
    structure = json.loads((folder / "tritonq.json").read_text())["structure"]
    structure["buffers"]["first"]["optional"]["multiplier"] = [2**50]
    edit(folder / "tritonq.json", structure=structure)


def float_codes(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"sound.codes": tensors["sound.codes"].float()}))


FAULTS = {
    "truncated": (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-9]), "is truncated"),
    "missing shard": (lambda f: shard(f).unlink(), "safetensors is missing"),
    "huge": (declare_a_huge_tensor, "not a safetensors file"),
    "newer": (lambda f: edit(f / "tritonq.json", version=3), "format version 3.*upgrade"),
    "outside": (lambda f: edit(f / "tritonq.json", shards=[f"../{shard(f).name}"]), "not one of that folder's"),
    "absolute": (lambda f: edit(f / "tritonq.json", shards=[str(shard(f))]), "not one of that folder's"),
    "half a manifest": (lambda f: (f / "tritonq.json").write_text('{"version"'), "not valid JSON"),
    "no multiplier": (lambda f: edit_tensors(f, lambda t: t.pop("second.multiplier")), "it lacks second.multiplier"),
    "NaN": (
        lambda f: edit_tensors(f, lambda t: t["first.weight_scale"].fill_(torch.nan)),
        "safetensors is damaged: first.weight_scale",
    ),
    "empty": (lambda f: (f / "tritonq.json").unlink(), "has no tritonq.json"),
    "gone": (shutil.rmtree, "there is no checkpoint"),
}
BY_VERSION = {
    1: FAULTS
    | {
        "no structure": (lambda f: edit(f / "tritonq.json", structure=None), "malformed"),
        "huge multiplier": (declare_a_huge_multiplier, "cannot take a multiplier"),
        "float codes": (float_codes, "not torch.int8"),
    },
    2: FAULTS
    | {
        "float codes": (float_codes, "sound.codes does not match its checksum"),
        "rewritten": (lambda f: edit_tensors(f, len, keep_metadata=False), "safetensors does not belong"),
    },
}


@pytest.fixture(scope="module")
def version_2(tmp_path_factory):
    return saved(zoo()[0], tmp_path_factory.mktemp("zoo"))


@pytest.mark.parametrize(("version", "fault"), [(own, fault) for own, table in BY_VERSION.items() for fault in table])
def test_a_fault_is_named_and_the_model_is_unchanged(tmp_path, version_2, version, fault):
    spoil, message = BY_VERSION[version][fault]
    spoil(shutil.copytree(VERSION_1 if version == 1 else version_2, tmp_path / "zoo"))
    assert_refused(tmp_path / "zoo", Zoo(), message)


@settings(max_examples=100)
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_no_flipped_bit_changes_the_model_unnoticed(version_2, place, bit):
    path, expected = shard(version_2), tritonq.load(version_2, Zoo()).state_dict()
    data = bytearray(original := path.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    path.write_bytes(data)
    try:
        outcome = tritonq.load(version_2, Zoo()).state_dict()
    except TritonqError as error:
        outcome = str(error)
    path.write_bytes(original)
    if isinstance(outcome, str):
        assert path.name in outcome
    else:
        torch.testing.assert_close(outcome, expected, rtol=0, atol=0)


WRITERS = {
    "save": tritonq.save,
    "save_pretrained": lambda model, folder: model.save_pretrained(folder),
    "export": lambda model, folder: tritonq.save(model, folder, "compressed-tensors"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_zeroed_end_is_found_by_every_loader(tmp_path, writer):
    WRITERS[writer](tritonq.convert(models.llama(), format="compressed-tensors"), tmp_path)
    data = shard(tmp_path).read_bytes()
    shard(tmp_path).write_bytes(data[: -len(data) // 10].ljust(len(data), b"\0"))
    for load in (tritonq.load,) if writer == "export" else (*LOADERS, native.verify):
        with pytest.raises(TritonqError, match=f"{re.escape(shard(tmp_path).name)} is damaged"):
            load(tmp_path)


def test_a_float_model_saved_over_an_int8_one_is_not_taken_for_it(tmp_path):
    saved(tritonq.convert(models.llama()), tmp_path)
    models.llama().save_pretrained(tmp_path)
    with pytest.raises(TritonqError, match=r"config\.json describes a float model"):
        tritonq.load(tmp_path)


@pytest.mark.parametrize("order", [("save", "save_pretrained"), ("save_pretrained", "save"), ("export", "save")])
def test_the_later_of_two_writers_wins(tmp_path, order):
    for writer in order:
        WRITERS[writer](model := tritonq.convert(models.llama(), format="compressed-tensors"), tmp_path)
    for load in LOADERS:
        assert torch.equal(load(tmp_path).lm_head.weight, model.lm_head.weight)
    if order[0] == "save":  # vLLM would follow the index
        with pytest.raises(TritonqError, match=r"index\.json is left from an earlier checkpoint"):
            native.verify(tmp_path)


def test_the_config_of_another_checkpoint_is_found(tmp_path):
    first, second = (saved(tritonq.convert(models.llama()), tmp_path / name) for name in "ab")
    shutil.copy(first / "config.json", second)
    for load in LOADERS:
        with pytest.raises(TritonqError, match="safetensors does not belong to this checkpoint"):
            load(second)
