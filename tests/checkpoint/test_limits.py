"""A checkpoint cannot ask for unbounded work, and reading or writing one leaves the random state alone."""

import json
import os
import shutil
import sys

import pytest
import torch
import transformers
from torch import nn

import tritonq
from tests import models
from tests.checkpoint.test_native import edit, saved
from tests.support import run_python
from tritonq import TritonqError
from tritonq.checkpoint import building, files, targets


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's resource limits")
def test_each_limit_holds_under_a_cap_on_memory_and_time(tmp_path):
    model, expected = tritonq.convert(models.llama(), format="compressed-tensors"), {}
    tritonq.save(model, tmp_path / "native")
    tritonq.save(model, tmp_path / "export", "compressed-tensors")
    quantization = json.loads((tmp_path / "export" / "config.json").read_text())["quantization_config"]

    def case(message, of="native"):
        folder = shutil.copytree(tmp_path / of, tmp_path / str(len(expected)))
        expected[str(folder)] = message
        return folder

    for name in ("config.json", "tritonq.json", "model.safetensors.index.json"):
        for depth in (files.MOST_JSON_DEPTH + 1, 100_000):
            (case("nested more than 64") / name).write_text(nested(depth))
    os.truncate(case("the limit for such a file") / "config.json", 1 << 34)
    (pipe := case("not a regular file") / "config.json").unlink()
    os.mkfifo(pipe)
    for change in (
        {"num_hidden_layers": 10**9},
        {"num_labels": 10**9},
        {"text_config": {"n_layer": 10**9}},
        {"architectures": ["SwinModel"], "depths": [1, 10**9]},
        {"architectures": ["GPTNeoModel"], "attention_types": [[["global"], 10**9]]},
    ):
        edit(case("and the limit is") / "config.json", **change)
    edit(case("modules, and the files hold only") / "config.json", num_hidden_layers=4096)
    edit(case("sizes or types differ") / "config.json", vocab_size=10**9)
    for pattern, message in {"((a{999}){999}){999}": "counting its repeats", "(?R)": "bad pattern"}.items():
        edit(case(message, "export") / "config.json", quantization_config=quantization | {"ignore": [f"re:{pattern}"]})
    script = f"""
        import pytest, resource, signal, tritonq
        from tritonq.checkpoint import header

        tritonq.load({str(tmp_path / "native")!r})
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        signal.alarm(300)
        for folder, message in {expected!r}.items():
            with pytest.raises(tritonq.TritonqError, match=message):
                tritonq.load(folder)
        many, long = "{{0..999999999}}", "x" * 9999 + "{{0..99999}}"
        for names in ([many], [many + ".{{1..0}}"], ["{{0,1}}." * 9999], ["{{0..9999}}"] * 999, [long]):
            with pytest.raises(tritonq.TritonqError, match="names more than|is empty"):
                header.layers_in({{"quant_method": "tritonq", "version": 2, "layers": [{{"names": names}}]}})
    """
    run_python(script)


def test_json_at_the_limit_is_read():
    assert files.parse_json(nested(files.MOST_JSON_DEPTH), "it")


def test_a_pattern_that_backtracks_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(targets, "MOST_SECONDS", 0.05)
    with pytest.raises(TritonqError, match="patterns that take over"):
        targets.Matcher()([r"re:(a|aa)+$"], ["a" * 99 + "b"], nn.ReLU())


def test_from_pretrained_refuses_too_many_layers(tmp_path):
    edit(saved(tritonq.convert(models.llama()), tmp_path) / "config.json", num_hidden_layers=4097)
    with pytest.raises(TritonqError, match="the limit is 4096"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("format", ["tritonq", "compressed-tensors"])
def test_the_global_generator_is_neither_used_nor_put_back(tmp_path, format):
    """A hook draws from it while the model is built, as another thread might. Nothing else may move it."""
    model = tritonq.convert(models.causal("llama"), format=format, smooth=False)
    reference = torch.Generator().set_state(torch.get_rng_state())

    def draw(*_):
        with torch._C.DisableTorchFunction():
            assert torch.rand(1) == torch.rand(1, generator=reference)

    with nn.modules.module.register_module_buffer_registration_hook(draw):
        tritonq.save(model, tmp_path, format)
        tritonq.load(tmp_path)
    draw()


def test_a_module_that_draws_as_it_is_built_has_a_generator_of_its_own():
    before = torch.get_rng_state()
    with building.without_weights(0):
        layer = nn.Linear(8, 8)
        drawn = [torch.randn(4), torch.empty(4).uniform_(), nn.init.xavier_normal_(torch.empty(2, 2))]
        drawn += [nn.init.trunc_normal_(torch.empty(4)), nn.init.normal_(torch.empty(4))]
    assert layer.weight.is_meta
    assert all(own.std() > 0 for own in drawn)
    assert torch.equal(torch.get_rng_state(), before)
