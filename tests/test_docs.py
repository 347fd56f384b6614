import re
import shlex
import shutil

import pytest
import transformers

from bench import publish
from tests import models
from tests.support import ROOT, code_blocks, run_python
from tritonq import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tables_are_those_of_the_committed_results():
    pages = [page.read_text(encoding="utf-8") for page in publish.PAGES]
    assert pages == list(map(publish.updated, publish.PAGES)), "run `python -m bench.publish`"
    assert sorted(re.findall(r"<!-- table: (\w+)", "".join(pages))) == sorted(publish._TABLES)
    assert {name for name in publish._TABLES if "|" not in publish.table(name)} <= {"llama"}  # which needs a GPU


@pytest.mark.parametrize(
    "page", ["README", "docs/converting", "docs/blocks", "docs/api", "docs/formats", "docs/migrating"]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A tiny model stands in for the hub's. The example marked `py` takes two processes: `parallel_check` runs it."""
    examples = code_blocks(f"{page}.md", "python")
    assert examples
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: models.llama())
    scope = {}
    for example in examples:
        exec(example, scope)


def test_the_package_can_be_extended_as_the_docs_say(tmp_path):
    shutil.copytree(ROOT / "tritonq", tmp_path / "tritonq")
    for change in re.split("^--- ", "".join(code_blocks("docs/extending.md", "diff")), flags=re.MULTILINE)[1:]:
        name, *lines = change.splitlines()
        old, new = ("\n".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        source = (tmp_path / name).read_text()
        assert source.count(old) == 1, old
        (tmp_path / name).write_text(source.replace(old, new))
    (example,) = code_blocks("docs/extending.md", "python")
    run_python(f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{example}")


def test_the_commands_in_the_docs_parse():
    lines = [line for page in PAGES for block in code_blocks(page, "sh") for line in block.splitlines()]
    commands = [found[1] for line in lines if (found := re.search(r"\btritonq (\w[^#]*)", line))]
    assert len(commands) > 5
    assert {cli.parser().parse_args(shlex.split(command)).command for command in commands} == set(cli._COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
