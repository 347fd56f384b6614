"""What programs and stored models rely on. `released.json` only ever grows; to add to it, run this file."""

import argparse
import functools
import inspect
import io
import json
import pickle
import pkgutil

import pytest
import safetensors.torch
import torch
from torch import nn

import tritonq
from tests import models
from tests.checkpoint.test_native import Zoo
from tests.support import ROOT, sqnr
from tritonq import cli
from tritonq.conversion.report import Report

RELEASED = ROOT / "tests" / "released.json"


def parameters(function):
    """A trailing * marks one that can be given only by keyword."""
    return [
        own.name + "*" * (own.kind == own.KEYWORD_ONLY) + ("" if own.default is own.empty else f"={own.default!r}")
        for own in inspect.signature(function).parameters.values()
    ]


@functools.cache
def signatures():
    public = {"Report": Report}
    for package in (tritonq, tritonq.nn, tritonq.ops):
        public |= {f"{package.__name__}.{name}": getattr(package, name) for name in package.__all__}
    found = {}
    for name, value in public.items():
        if inspect.isfunction(value):
            found[name] = parameters(value)
        elif inspect.isclass(value):
            found[name] = [] if value is Report or issubclass(value, Exception) else parameters(value.__init__)
            for member in ("from_float", "from_reference", "set_weight_bias", "set_weight", "quantize", "plot"):
                found |= {f"{name}.{member}": parameters(getattr(value, member))} if hasattr(value, member) else {}
    return found


def flags():
    for name, command in cli._COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser())
        yield from (f"{name} {flag}" for action in parser._actions for flag in action.option_strings or [action.dest])


def pickled_names():
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    convolutions = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)).eval()
    converted = [
        tritonq.convert(models.causal("mixtral")),
        tritonq.convert(models.llama(), kv_cache="int8")(models.tokens()).past_key_values,
        tritonq.convert(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)),
        tritonq.convert(convolutions, calibration=[torch.randn(2, 8, 4, 4)], activations="static"),
    ]
    Recorder(io.BytesIO(pickle.dumps([converted, [getattr(tritonq.nn, name) for name in tritonq.nn.__all__]]))).load()
    return [name for name in names if name.startswith("tritonq.")]


def listed():
    return {"flags": sorted(flags()), "pickled": sorted(pickled_names())}


@pytest.fixture
def released():
    return json.loads(RELEASED.read_text())


def broken_calls(released, now):
    """A call may gain arguments that have defaults, after its positional ones."""
    for name, old in released.items():
        new, positional = now.get(name, [None]), [parameter for parameter in old if "*" not in parameter]
        is_kept = set(old) <= set(new) and new[: len(positional)] == positional
        if not (name in now and is_kept and all("=" in parameter for parameter in set(new) - set(old))):
            yield name


def test_every_released_call_still_binds_and_none_is_missing_from_the_list(released):
    assert list(broken_calls(released["signatures"], signatures())) == []
    assert signatures() == released["signatures"]


def test_the_loss_of_any_argument_is_noticed(released):
    for name, now in signatures().items():
        for lost in now:
            changed = signatures_without(name, lost)
            assert list(broken_calls(released["signatures"], changed)) == [name], lost


def signatures_without(name, lost):
    return signatures() | {name: [parameter for parameter in signatures()[name] if parameter != lost]}


def test_flags_are_the_released_ones(released):
    assert sorted(flags()) == released["flags"]


def test_what_a_pickled_model_names_is_still_there(released):
    assert set(pickled_names()) <= set(released["pickled"])
    assert not [name for name in pickled_names() if ":_" in name]
    assert all(map(pkgutil.resolve_name, released["pickled"]))


STORED = ROOT / "tests" / "checkpoint" / "version-1"


@torch.no_grad()
def test_a_pickle_with_fusions_and_a_folded_batch_norm_opens_whole():
    """It was written by commit 5c3ac58."""
    model, x, expected = torch.load(STORED.parent / "pickle-5c3ac58.pt", weights_only=False)
    assert sqnr(model(x), expected) > 80
    assert [type(model[i]) for i in (1, 2, 5, 6)] == [nn.BatchNorm2d, nn.ReLU, nn.BatchNorm2d, nn.LayerNorm]
    assert tritonq.report(model).to_frame().fusions.tolist() == [
        "batch_norm+activation+chain",
        "batch_norm+chain",
        "norm",
    ]
    model[5].bias.add_(torch.arange(8))
    assert (
        sqnr(
            model[:6](x) - torch.arange(8)[:, None, None],
            torch.load(STORED.parent / "pickle-5c3ac58.pt", weights_only=False)[0][:6](x),
        )
        > 80
    )


@torch.no_grad()
def test_a_state_dict_with_a_folded_batch_norm_loads_into_a_new_conversion():
    state = safetensors.torch.load_file(next(STORED.glob("tritonq-*.safetensors")))
    state = {name.removeprefix("image."): tensor for name, tensor in state.items() if name.startswith("image.")}
    model, x = tritonq.convert(Zoo().image.eval()), torch.randn(2, 4, 5, 5)
    assert "1.folded" in state
    model.load_state_dict(state)
    assert sqnr(model(x), model[3](model[0](x).relu())) > 60  # the stored convolution does all that the norm did
    original = Zoo().image.eval()
    model.load_state_dict(original.state_dict())
    assert sqnr(model[:2](x), original[:2](x)) > 25


if __name__ == "__main__":
    earlier = json.loads(RELEASED.read_text())
    assert not list(broken_calls(earlier["signatures"], signatures()))
    lists = {kind: sorted({*names, *earlier[kind]}) for kind, names in listed().items()}
    RELEASED.write_text(json.dumps({"signatures": signatures()} | lists, indent=1) + "\n")
