"""What programs and stored models rely on. `released.json` only ever grows; to add to it, run this file."""

import argparse
import inspect
import io
import json
import pickle
import pkgutil

import pytest
import torch
from torch import nn

import tritonq
from tests import models
from tests.support import ROOT
from tritonq import cli
from tritonq.conversion.report import Report

RELEASED = ROOT / "tests" / "released.json"


def parameters(function):
    """A trailing * marks one that can be given only by keyword."""
    return [
        own.name + "*" * (own.kind == own.KEYWORD_ONLY) + ("" if own.default is own.empty else f"={own.default!r}")
        for own in inspect.signature(function).parameters.values()
    ]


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


def schemas():
    """An exported program calls these."""
    return [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("tritonq::")]


def pickled_names():
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    convolutions = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)).eval()
    converted = [
        tritonq.convert(models.causal("mixtral")),
        tritonq.convert(convolutions, calibration=[torch.randn(2, 8, 4, 4)], activations="static"),
    ]
    Recorder(io.BytesIO(pickle.dumps([converted, [getattr(tritonq.nn, name) for name in tritonq.nn.__all__]]))).load()
    return [name for name in names if name.startswith("tritonq.")]


def listed():
    return {"flags": sorted(flags()), "schemas": sorted(schemas()), "pickled": sorted(pickled_names())}


@pytest.fixture
def released():
    return json.loads(RELEASED.read_text())


def test_every_released_call_still_binds(released):
    now = signatures()
    assert now.keys() == released["signatures"].keys()
    for name, old in released["signatures"].items():
        positional = [own for own in old if "*" not in own]
        assert now[name][: len(positional)] == positional, name
        assert set(old) <= set(now[name]), name
        assert all("=" in own for own in set(now[name]) - set(old)), name


def test_flags_and_op_schemas_are_the_released_ones(released):
    assert sorted(flags()) == released["flags"]
    assert sorted(schemas()) == released["schemas"]


def test_what_a_pickled_model_names_is_still_there(released):
    assert set(pickled_names()) <= set(released["pickled"])
    assert all(map(pkgutil.resolve_name, released["pickled"]))


if __name__ == "__main__":
    earlier = json.loads(RELEASED.read_text())
    lists = {kind: sorted({*names, *earlier[kind]}) for kind, names in listed().items()}
    RELEASED.write_text(json.dumps({"signatures": signatures() | earlier["signatures"]} | lists, indent=1) + "\n")
