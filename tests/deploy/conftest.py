import pytest

from support.server import serving


@pytest.fixture(scope="package")
def server():
    with serving(key="open-sesame") as running:
        yield running
