import re

from bench import publish
from tests.support import ROOT


def test_the_tables_are_those_of_the_committed_results():
    assert publish.PAGE.read_text(encoding="utf-8") == publish.updated(), "run `python -m bench.publish`"
    assert all(publish.table(name) for name in publish._TABLES)


def test_the_api_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    scope = {}
    for example in examples:
        exec(example, scope)
