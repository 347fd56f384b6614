"""`save` replaces only the files of a checkpoint of ours, and the folder's tokenizer is the model's own."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tritonq
from tests import models
from tests.checkpoint.test_commit import contents, linear
from tests.checkpoint.test_handover import source, tokenizer
from tests.checkpoint.test_native import edit, saved
from tritonq import TritonqError, TritonqWarning

FORMATS = ["tritonq", "compressed-tensors"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source(folder := tmp_path_factory.mktemp("float"), "own")
    return tritonq.convert(AutoModelForCausalLM.from_pretrained(folder), format="compressed-tensors")


def template_in(folder):
    return AutoTokenizer.from_pretrained(folder).chat_template


def quantized_by(method):
    def write(folder):
        models.llama().save_pretrained(folder)
        edit(folder / "config.json", quantization_config={"quant_method": method})

    return write


def weights_copied_over_an_export(folder):
    tritonq.save(tritonq.convert(models.llama(), format="compressed-tensors"), folder, "compressed-tensors")
    safetensors.torch.save_file({"x": torch.ones(1)}, folder / "model.safetensors")


FOREIGN = {
    "another program's config": lambda folder: (folder / "config.json").write_text('{"my_app": 1}'),
    "a config that is not JSON": lambda folder: (folder / "config.json").write_text("mine"),
    "a manifest's name": lambda folder: (folder / "tritonq.json").write_text("{}"),
    "a generation config": lambda folder: (folder / "generation_config.json").write_text("{}"),
    "a broken link": lambda folder: (folder / "config.json").symlink_to("nowhere"),
    "a float model": lambda folder: models.llama().save_pretrained(folder, max_shard_size="100KB"),
    "GPTQ": quantized_by("gptq"),
    "another tool's export": quantized_by("compressed-tensors"),
    "other weights": weights_copied_over_an_export,
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fill", FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_file_in_the_way_is_refused(tmp_path, model, format, fill):
    fill(tmp_path)
    before, names = contents(tmp_path), set(tmp_path.iterdir())
    with pytest.raises(TritonqError, match="which tritonq did not write"):
        tritonq.save(model, tmp_path, format)
    assert (contents(tmp_path), set(tmp_path.iterdir())) == (before, names)


NAMES = """config.json README.md LICENSE model.safetensors model.safetensors.index.json pytorch_model.bin vocab.txt
tokenizer.json chat_template.jinja tritonq.extras.json tritonq-mine.safetensors modules.json""".split()


@settings(max_examples=25)
@given(st.sets(st.sampled_from(NAMES), min_size=1, max_size=2), st.sampled_from(FORMATS), st.booleans())
def test_no_file_of_the_users_is_ever_changed(tmp_path_factory, model, names, format, has_checkpoint):
    folder = tmp_path_factory.mktemp("out")
    if has_checkpoint:
        tritonq.save(model, folder, format)
    for name in names:
        (folder / name).write_text('{"mine": "all of it"}')
    before = contents(folder)
    try:
        tritonq.save(model, folder, format)
        tritonq.save(model, folder, format)
    except TritonqError:
        assert contents(folder) == before
    else:
        assert torch.equal(tritonq.load(folder).lm_head.weight, model.lm_head.weight)
        assert {name: before[name] for name in names}.items() <= contents(folder).items()


@pytest.mark.parametrize("text", ['{"my_app": 1}', "not JSON"])
def test_a_model_without_a_config_leaves_another_programs_alone(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    saved(linear(), tmp_path)
    assert torch.equal(tritonq.load(saved(layer := linear(), tmp_path), nn.Linear(8, 8)).codes, layer.codes)
    assert (tmp_path / "config.json").read_text() == text


@pytest.mark.parametrize("format", FORMATS)
def test_a_tokenizer_can_be_given(tmp_path, model, format):
    tritonq.save(model, tmp_path / "object", format, tokenizer=tokenizer("given"))
    tritonq.save(model, tmp_path / "name", format, tokenizer=tmp_path / "object")
    assert template_in(tmp_path / "object") == template_in(tmp_path / "name") == "given"
    assert (tmp_path / "name" / "LICENSE").exists()
    tritonq.save(linear(), tmp_path / "plain", tokenizer=tokenizer("given"))
    assert template_in(tmp_path / "plain") == "given"


def test_a_bad_tokenizer_is_named_and_nothing_is_written(tmp_path, model):
    models.llama().config.save_pretrained(tmp_path / "blank")
    (tmp_path / "blank" / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    cases = {5: "not int", tmp_path: "no tokenizer's files", tmp_path / "typo": "no folder"}
    for bad, message in (cases | {tmp_path / "blank": "lacks its vocabulary"}).items():
        with pytest.raises(TritonqError, match=message):
            tritonq.save(model, tmp_path / "out", tokenizer=bad)
    assert not (tmp_path / "out").exists()


def test_the_earlier_models_tokenizer_goes_with_it(tmp_path):
    first, folder = source(tmp_path / "first", "first"), tmp_path / "int8"
    AutoTokenizer.from_pretrained(tmp_path / "first").save_pretrained(folder)
    saved(first, folder)
    assert template_in(saved(source(tmp_path / "second", template=None), folder)) is None
    with pytest.warns(TritonqWarning, match="no tokenizer or processor is saved.*the earlier model's"):
        saved(tritonq.convert(models.llama()), folder)
    assert not list(folder.glob("tokenizer*"))


@pytest.mark.parametrize("is_first", [True, False])
def test_the_users_tokenizer_stays_and_no_other_model_gets_it(tmp_path, model, is_first):
    folder = tmp_path / "int8" if is_first else saved(model, tmp_path / "int8")
    tokenizer("mine").save_pretrained(folder)
    (folder / "README.md").write_text("mine")
    saved(model, folder)
    assert template_in(saved(model, folder)) == (folder / "README.md").read_text() == "mine"
    before = contents(folder)
    for other in (source(tmp_path / "other", "other"), tritonq.convert(models.llama())):
        with pytest.raises(TritonqError, match="holds a tokenizer that tritonq did not write"):
            tritonq.save(other, folder)
    assert contents(folder) == before
    tritonq.save(other, folder, tokenizer=tokenizer("mine"))
    assert template_in(folder) == "mine"


def test_a_model_is_saved_over_its_own_folder_again_and_again(tmp_path, model):
    loaded = tritonq.load(saved(model, tmp_path / "int8"))
    tritonq.save(loaded, tmp_path / "int8", tokenizer=tokenizer("changed"))
    assert template_in(saved(loaded, tmp_path / "int8")) == template_in(saved(loaded, tmp_path / "copy")) == "changed"


@pytest.mark.parametrize("change", ["gone", "replaced"])
def test_a_source_that_is_no_longer_the_models_gives_no_tokenizer(tmp_path, change):
    converted = source(tmp_path / "float")
    shutil.rmtree(tmp_path / "float")
    if change == "replaced":
        source(tmp_path / "float", "other")
    with pytest.warns(TritonqWarning, match="no tokenizer or processor is saved.*(is no folder|has changed)"):
        tritonq.load(saved(converted, tmp_path / "int8"))
    assert not list((tmp_path / "int8").glob("tokenizer*"))


def test_a_local_subfolder_and_a_change_of_directory(tmp_path, monkeypatch):
    source(tmp_path / "float", "parent")
    source(tmp_path / "float" / "small", "small")
    monkeypatch.chdir(tmp_path)
    converted = tritonq.convert(AutoModelForCausalLM.from_pretrained("float", subfolder="small"))
    monkeypatch.chdir(tmp_path / "float")
    assert template_in(saved(converted, tmp_path / "int8")) == "small"
    assert "_tritonq" not in json.dumps(converted.config.to_dict())


def test_a_model_that_only_names_its_folder_gets_a_tokenizer_unless_several_could_be_meant(tmp_path):
    source(tmp_path / "float", "parent")
    source(tmp_path / "float" / "step-500", "parent")
    built = tritonq.convert(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "float")))
    assert template_in(saved(built, tmp_path / "one")) == "parent"
    source(tmp_path / "float" / "small", "small")
    with pytest.warns(TritonqWarning, match="does not say which revision or subfolder"):
        saved(built, tmp_path / "several")
