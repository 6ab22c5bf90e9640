import pytest

from pelton_cli.options.parsing import OTHER_VARIABLES
from tests.docs.option_tables import DOCS, GENERATED, PAGES, current


@pytest.mark.parametrize("page", PAGES)
def test_the_tables_are_those_of_the_code(page):
    text = (DOCS / page).read_text()
    assert GENERATED.search(text)
    assert text == current(page), "run `python -m tests.docs.option_tables`"


def test_the_variables_of_no_option_are_listed():
    page = (DOCS / "operating/options.md").read_text()
    assert all(f"`{name}`" in page for name in OTHER_VARIABLES)
