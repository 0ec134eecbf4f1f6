import openai
import pytest

from tests.api.canned_server import start_canned_server
from tests.api.small_server import start_small_server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def canned():
    """A server and the control of its canned engine. A test must consume every completion that it enqueues."""
    with start_canned_server() as server_and_engine:
        yield server_and_engine


@pytest.fixture(scope="session")
def small_server(tmp_path_factory):
    with start_small_server(tmp_path_factory.mktemp("keys")) as server:
        yield server
