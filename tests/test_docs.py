"""The manual's examples run, and its links resolve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
CODE_BLOCK = re.compile(r"```(?P<language>\w*)\n(?P<code>.*?)```", re.DOTALL)


def list_python_examples(page):
    """Return the code of each Python block in `page`."""
    return [code for language, code in CODE_BLOCK.findall(page.read_text()) if language == "python"]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)$", read_prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


# The README's example loads the default model, so test_real_models.py runs it.
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in MANUAL_PAGES
        for index, code in enumerate(list_python_examples(page))
    ],
)
def test_python_example_runs(code):
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *MANUAL_PAGES], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"(?m)^python3 .*pytest$", (ROOT / "README.md").read_text())
    assert command in (ROOT / ".ci" / "run").read_text().replace(" -q", "")
