import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from server.models.hub_timeouts import clamp_hub_timeouts
from tests import servers
from tests.serving import scripted_engine

clamp_hub_timeouts()  # some tests call huggingface_hub directly


@pytest.fixture(scope="session")
def server():
    """One real server, for every test that needs no flags of its own and leaves it healthy."""
    with servers.start_server("--tokens", 4096) as server_process:
        yield server_process


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def scripted():
    """A scripted server with a concurrency limit of 2 and a queue capacity of 3, for tests that leave it healthy."""
    with scripted_engine.start_scripted_server("--batch", 2, "--queue", 3) as server_and_scripts:
        yield server_and_scripts


def pytest_sessionfinish(session):
    """Fail a CI run that skipped a test, because CI has every dependency of the tests."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nA skipped test fails the run when CI is set.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
