import ast

import pytest

from tests.support import ROOT
from tritonq import backends, cpu
from tritonq.core import reference

#: Each may import only those before it.
ORDER = "errors config reference timing tuning kernels cpu ops nn fusion calibration conversion".split()
ORDER += "checkpoint tuner measure cli".split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_one_way_and_only_the_kernels_import_triton():
    paths = [path for path in (ROOT / "tritonq").rglob("*.py") if path.parent.name != "tritonq" or path.stem[0] != "_"]
    assert len(paths) > len(ORDER)
    for path in paths:
        part = path.relative_to(ROOT / "tritonq").parts[0].removesuffix(".py")
        for package, *rest in (name.split(".") for name in imports(path)):
            assert package != "triton" or part == "kernels", path
            if package == "tritonq" and rest:
                assert ORDER.index(rest[0]) <= ORDER.index(part), (path, rest[0])


def test_only_one_guarded_place_imports_what_a_dependency_keeps_private():
    def is_private(name):
        return any(part.startswith("_") and not part.startswith("__") for part in name.split("."))

    importers = {path.name for path in (ROOT / "tritonq").rglob("*.py") if any(map(is_private, imports(path)))}
    assert importers == {"interpreter.py"}


@pytest.mark.parametrize("op", backends.OPS)
def test_an_op_has_one_name_everywhere(op):
    assert callable(getattr(reference, op))
    assert callable(getattr(cpu, op))
    for folder in ["kernels", "ops"][: 1 if op == "pixels" else 2]:  # only `ops.conv` launches that one
        assert f"\ndef {op}(" in (ROOT / "tritonq" / folder / f"{op}.py").read_text()
    assert (ROOT / "tests" / "kernels" / f"test_{op}.py").exists()
