"""The manual's Python runs, and what it names exists."""

import re
import runpy
from pathlib import Path

import pytest

import dynaxla
from tests.helpers import slow_except

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their blocks are parts of other files. tests/cli runs those of debugging.md.
FRAGMENTS = {"contributing.md", "debugging.md", "options.md"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    slow_except(
        [page for page in PAGES if blocks(page, "python") and page.name not in FRAGMENTS], PAGES[0]
    ),
    ids=lambda page: page.name,
)
def test_python_runs_on_xla(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    runpy.run_path(str(script), run_name="__main__")
    assert dynaxla.stats().executions > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_scripts_and_targets_exist(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for script in re.findall(r"\bexamples/\w+\.py", text):
        assert (ROOT / script).exists()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^|\$ )make ([\w-]+)(?=`|$| +[A-Z#])", text, re.MULTILINE)) <= {
        *targets
    }
