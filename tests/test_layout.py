import ast
import graphlib
from collections import defaultdict

import torch

from tests.support import ROOT

#: Each may import only those before it.
ORDER = ["core", "legacy", "backends", "ops", "introspect", "nn", "tuning_problems", "blocks", "calibration"]
ORDER += ["conversion", "checkpoint", "plugins", "benchmark", "tuner", "cli"]

EVERY_PATH = list((ROOT / "tritonq").rglob("*.py"))
PATHS = [path for path in EVERY_PATH if path.parent.name != "tritonq" or path.stem[0] != "_"]


def parts(path):
    return path.relative_to(ROOT / "tritonq").with_suffix("").parts


def rank(parts):
    return ORDER.index(parts[0])


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_imports_go_one_way_and_only_its_back_end_imports_triton():
    assert len(PATHS) > len(ORDER)
    for path in PATHS:
        for package, *rest in (name.split(".") for name in imports(path)):
            assert package != "triton" or parts(path)[:2] == ("backends", "triton"), path
            if package == "tritonq" and rest:
                assert rank(rest) <= rank(parts(path)), (path, rest)


def test_no_files_import_each_other_in_a_circle():
    """Imports within functions count too."""
    paths = {".".join(("tritonq", *parts(path))).removesuffix(".__init__"): path for path in EVERY_PATH}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)} & paths.keys()
        for module, path in paths.items()
    }
    assert "tritonq.backends.triton.kernels.hopper" in graph["tritonq.backends.triton.kernels.matmul"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)  # a circle raises, and is named


def test_the_layers_and_the_launchers_do_not_choose_tiles():
    for folder, banned in (("nn", "backends.triton"), ("backends/triton/kernels", "backends.triton.tiling.lookup")):
        names = [name for path in (ROOT / "tritonq" / folder).rglob("*.py") for name in imports(path)]
        assert names
        assert [name for name in names if name.startswith(f"tritonq.{banned}")] == []


def test_only_guarded_places_import_a_private_name():
    importers = {path.name for path in PATHS if any(any(map(is_private, name.split("."))) for name in imports(path))}
    assert importers == {"interpreter.py", "scratch.py"}


def test_no_package_reads_anothers_private_attributes():
    defined, read = defaultdict(set), defaultdict(set)
    for path in PATHS:
        for node in nodes(path):
            if isinstance(node, ast.FunctionDef):
                defined[parts(path)[0]].add(node.name)
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (defined if is_own else read)[parts(path)[0]].add(node.attr)
    ours = set().union(*defined.values()) - set(dir(torch.nn.Module())) - {"_replace", *dir(torch)}
    assert {package: found for package in read if (found := read[package] & ours - defined[package])} == {}
