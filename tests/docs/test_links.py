import re

import pytest

from tests.docs.pages import PAGES, ROOT


def prose(path):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", path.read_text())


def links(page):
    """Each as it is written, with the path and the anchor that it names."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(ROOT / page)):
        path, _, anchor = link.partition("#")
        yield link, ((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_link_leads_to_one_place(page):
    broken = [
        link
        for link, path, anchor in links(page)
        if not path.exists() or (anchor and anchors(path).count(anchor) != 1)
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {path for _, path, _ in links("README.md")}
    assert [page for page in PAGES[1:] if ROOT / page not in listed] == []
