import pytest

from tests.http.sites import serve_site


@pytest.fixture
def site():
    with serve_site() as site:
        yield site
