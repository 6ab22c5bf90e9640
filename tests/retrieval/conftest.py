from functools import cache

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of one of MODELS, by its name."""
    from tests.retrieval.models import MODELS

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        MODELS[name](folder)
        return folder

    return save
