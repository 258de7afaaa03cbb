"""Every relative link of the manual leads to a file, and to a heading if it names one."""

from pathlib import Path

import pytest
from pages import ROOT, anchors, relative_links

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *DOCS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_readme_names_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links(README)}
    assert [page.name for page in DOCS if page not in linked] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A layer's `limits`\n```sh\n# Comment\n```\n"
        "[a](#a-layers-limits) [b](page.md#comment) [c](other.md) [d](https://example.org) `[e](f)`"
    )
    assert broken_links(page) == ["page.md#comment", "other.md"]
