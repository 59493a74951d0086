"""The docs agree with the code, and their links lead somewhere."""

import dataclasses
import re
from pathlib import Path

import pytest

from clickmill.jobs.prepare.result import PrepareResult
from tools import write_reference

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "containers/README.md"]


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_reference_is_up_to_date():
    """If this fails, run `make reference`."""
    commands, python = pages = write_reference.pages()
    for path, text in pages.items():
        assert path.read_text() == text
    assert "| `--min-count N` |" in pages[commands]
    for field in dataclasses.fields(PrepareResult):
        assert f"| `{field.name}` |" in pages[python]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_source_files_that_a_page_names_exist(name):
    files = [f"/{path.relative_to(ROOT)}" for path in ROOT.glob("[et]*/**/*.py")]
    named = re.findall(r"`([\w/]+\.py)`", without_code_blocks(ROOT / "docs" / name))
    assert named
    assert [path for path in named if not any(file.endswith(f"/{path}") for file in files)] == []
