"""What programs and stored models rely on. `released.json` only ever grows; to add to it, run this file."""

import argparse
import inspect
import io
import json
import pickle
import pkgutil
import re

import pytest
import safetensors.torch
import torch
from torch import nn

import tritonq
from tests import models
from tests.checkpoint.test_native import Zoo
from tests.support import ROOT, run_python, sqnr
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
        tritonq.convert(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)),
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
    now = schemas()
    assert set(now) <= set(released["schemas"])
    for old in released["schemas"]:  # an op may gain arguments, at its end and with defaults
        start, end = old.rsplit(") ->", 1)
        assert any(re.fullmatch(rf"{re.escape(start)}(, [^,=]+=[^,]+)*\) ->{re.escape(end)}", new) for new in now), old


def test_what_a_pickled_model_names_is_still_there(released):
    assert set(pickled_names()) <= set(released["pickled"])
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


def test_the_op_that_exported_fusions_call_still_lays_its_outputs_end_to_end(device):
    layers = [tritonq.nn.Int8Linear.from_float(nn.Linear(64, n).to(device)) for n in (8, 24)]
    gate, up = torch.randn(2, 3, 5, 64, device=device)
    weights = ([getattr(layer, name).detach() for layer in layers] for name in ("codes", "weight_scale", "bias"))
    arguments = (
        gate,
        up,
        None,
        None,
        None,
        0.0,
        0.0,
        "silu",
        0.0,
        *weights,
        None,
        None,
        torch.float32,
        True,
        None,
        0.0,
        None,
        0,
    )
    expected = torch.cat([layer(nn.functional.silu(gate) * up).flatten() for layer in layers])
    assert sqnr(torch.ops.tritonq.shared(*arguments), expected) > 50
    assert set(torch.library.opcheck(torch.ops.tritonq.shared, arguments).values()) == {"SUCCESS"}


def test_modules_that_moved_import_where_they_were():
    script = """
        import tritonq
        assert tritonq.errors.InputError is tritonq.core.errors.InputError
        from tritonq.ops.backend import use_backend
        from tritonq.tuning.lookup import user_table
        from tritonq.tuning import search, keys
        from tritonq.config import BLOCK, Grid
        from tritonq.conversion.report import Report
        assert (use_backend, user_table) == (tritonq.use_backend, tritonq.backends.triton.tiling.lookup.user_table)
        assert search.search is tritonq.tuner.search.search and keys.BUCKETS
    """
    run_python(script)


if __name__ == "__main__":
    earlier = json.loads(RELEASED.read_text())
    lists = {kind: sorted({*names, *earlier[kind]}) for kind, names in listed().items()}
    RELEASED.write_text(json.dumps({"signatures": signatures() | earlier["signatures"]} | lists, indent=1) + "\n")
