import functools

import pytest

from tests.deploy.images import Image, build_image


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Builds a Dockerfile target when it is first asked for. None is anyone else's image."""

    @functools.cache
    def image(target):
        root = tmp_path_factory.mktemp("image")
        return build_image(target, root) if target else Image(root)

    return image
