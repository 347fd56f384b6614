import re

import pytest

from bench import publish
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_are_those_of_the_committed_results():
    assert publish.PAGE.read_text(encoding="utf-8") == publish.updated(), "run `python -m bench.publish`"
    assert all(publish.table(name) for name in publish._TABLES)


@pytest.mark.parametrize("page", ["converting", "api", "formats", "migrating"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    """Those marked `py` need a model from the hub or several processes."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    scope = {}
    for example in examples:
        exec(example, scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
