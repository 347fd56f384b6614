"""Whatever stops a save, and whoever saves or loads meanwhile, the folder has the old model or the new one."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonq
from tests import models
from tests.checkpoint.test_handover import tokenizer
from tests.checkpoint.test_native import VERSION_1, Zoo, saved, zoo
from tritonq import TritonqError
from tritonq.checkpoint import commit, draft, files

OPERATIONS = [(os, name) for name in "mkdir rmdir link unlink rename replace chmod fsync".split()]
OPERATIONS += [(io, "open"), (shutil, "copyfile"), (safetensors.torch, "save_file")]


@contextlib.contextmanager
def before_each_operation(action):
    is_acting = False

    def watched(operation):
        def call(*args, **options):
            nonlocal is_acting
            if not is_acting:
                is_acting = True
                try:
                    action()
                finally:
                    is_acting = False
            return operation(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, watched(getattr(module, name)))
        yield


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != commit.LOCK)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def left_by_kills(folder, save):
    """A copy of the folder as it is before each of the save's file operations, and after the last."""
    copies, states = [], []

    def copy():
        state = contents(folder)
        if f"{commit.DRAFT}/.journal" not in state:  # such a draft is never read, so two samples of it are enough
            drafted = [name for name in state if name.startswith(commit.DRAFT)]
            state = {name: own for name, own in state.items() if name not in drafted} | {"": bool(drafted)}
        if state not in states:
            states.append(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"kill-{len(copies)}")))

    with before_each_operation(copy):
        save()
    copy()
    return copies


def assert_old_then_new(outcomes):
    assert [key for key, _ in itertools.groupby(outcomes)] == ["old", "new"]


def linear():
    return tritonq.convert(nn.Linear(8, 8))


def which(candidates, model):
    first = next(iter(model.state_dict().values()))
    (name,) = (name for name, own in candidates.items() if torch.equal(next(iter(own.state_dict().values())), first))
    return name


@pytest.mark.parametrize(
    ("before", "after"),
    [("tritonq", "tritonq"), ("compressed-tensors", "compressed-tensors"), ("save_pretrained", "tritonq")],
)
def test_a_kill_at_any_operation(tmp_path, monkeypatch, before, after):
    monkeypatch.setattr(draft, "SHARD_BYTES", 60_000 if after == "tritonq" else 2**30)
    folder, epsilons = tmp_path / "folder", {"old": 1e-6, "new": 1e-2}
    both = {
        name: tritonq.convert(models.llama(num_hidden_layers=1, rms_norm_eps=own), format="compressed-tensors")
        for name, own in epsilons.items()
    }
    if before == "save_pretrained":
        both["old"].save_pretrained(folder)
    else:
        tritonq.save(both["old"], folder, before, tokenizer=tokenizer("old"))
    (folder / "notes.txt").write_text("mine")
    outcomes = []
    for left in left_by_kills(folder, lambda: tritonq.save(both["new"], folder, after, tokenizer=tokenizer("new"))):
        outcomes.append(name := which(both, model := tritonq.load(left)))
        assert model.config.rms_norm_eps == epsilons[name]
        if (left / "config.json").exists():  # other programs start from it
            assert which(both, AutoModelForCausalLM.from_pretrained(left)) == name
            if (before, name) != ("save_pretrained", "old"):
                assert AutoTokenizer.from_pretrained(left).chat_template == name
        tritonq.save(both["new"], left, after, tokenizer=tokenizer("new"))
        assert contents(left) == contents(folder)
    assert_old_then_new(outcomes)
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_over_version_1_and_another_during_the_next_save(tmp_path, monkeypatch, has_links):
    def no_link(*_, **__):
        raise OSError(errno.EPERM, "no hard links here")

    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    folder = shutil.copytree(VERSION_1, tmp_path / "folder")
    three = {"old": tritonq.load(folder, Zoo()), "new": zoo()[0], "next": zoo()[0]}

    def found(left):
        codes = tritonq.load(left, Zoo()).first.codes
        return next(name for name, own in three.items() if torch.equal(own.first.codes, codes))

    copies = left_by_kills(folder, lambda: tritonq.save(three["new"], folder))
    assert_old_then_new(outcomes := [found(left) for left in copies])
    again = shutil.copytree(copies[outcomes.index("new")], tmp_path / "again" / "folder")
    outcomes = map(found, left_by_kills(again, lambda: tritonq.save(three["next"], again)))
    assert [key for key, _ in itertools.groupby(outcomes)] == ["new", "next"]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_an_error_at_any_operation(tmp_path, error):
    old, new, outcomes = linear(), linear(), []
    template = saved(old, tmp_path / "old")
    for number in itertools.count():
        folder, counter = shutil.copytree(template, tmp_path / str(number)), itertools.count()

        def fail(counter=counter, number=number):
            if next(counter) == number:
                raise error

        is_done = False
        with contextlib.suppress(TritonqError, KeyboardInterrupt), before_each_operation(fail):
            tritonq.save(new, folder)
            is_done = True
        codes = tritonq.load(folder, nn.Linear(8, 8)).codes
        outcomes.append("new" if torch.equal(codes, new.codes) else "old")
        assert torch.equal(codes, new.codes) or (not is_done and contents(folder) == contents(template))
        if next(counter) <= number:
            break
    assert set(outcomes) == {"old", "new"}


def test_two_savers_and_a_reader_at_once(tmp_path):
    candidates = {name: tritonq.convert(models.llama(num_hidden_layers=1)) for name in "ab"}
    tritonq.save(candidates["a"], tmp_path, tokenizer=tokenizer("a"))
    together = threading.Barrier(3, timeout=60)

    def work(name):
        together.wait()
        if name == "reader":
            return which(candidates, tritonq.load(tmp_path))
        return tritonq.save(candidates[name], tmp_path, tokenizer=tokenizer(name))

    with ThreadPoolExecutor(3) as pool:
        for _ in range(6):
            assert list(pool.map(work, ["a", "b", "reader"]))[2] in candidates
            assert which(candidates, tritonq.load(tmp_path)) == AutoTokenizer.from_pretrained(tmp_path).chat_template
            assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_a_load_that_a_save_overtakes_starts_again(tmp_path, monkeypatch):
    waiting, read_tensors = [new := linear()], files.read_tensors

    def late(*args):
        if waiting:
            tritonq.save(waiting.pop(), tmp_path)
        return read_tensors(*args)

    saved(linear(), tmp_path)
    monkeypatch.setattr(files, "read_tensors", late)
    assert torch.equal(tritonq.load(tmp_path, nn.Linear(8, 8)).codes, new.codes)
