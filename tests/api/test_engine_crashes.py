"""Recovery from crashes of the real engine, as a client sees it."""

import signal

import pytest

from tests import servers


@pytest.fixture(scope="module")
def server():
    """Start a separate server, because these tests change its restart count and its kernels."""
    with servers.start_server("--tokens", 256, "--batch", 4) as server:
        yield server


def test_a_stream_resumes_after_the_engine_is_killed(server):
    body = {"prompt": "1, 2, 3, 4,", "raw": True, "temperature": 0, "max_tokens": 100}
    expected = server.post("/generate", body).json()["text"]
    stream = server.stream("/generate", body)
    first = next(stream)
    server.find_children("engine")[0].kill()
    *later_events, last = stream
    assert "".join(event["text"] for event in [first, *later_events]) == expected
    assert last["usage"]["completion_tokens"] == 100
    servers.wait_until(lambda: server.get("/info").json()["load"]["restarts"] == 1)


def test_the_engine_falls_back_to_ggml_kernels_after_three_crashes(server):
    """This test is last in its file, because the fallback is permanent."""

    def get_info():
        return server.get("/info").json()

    def wait_for_restart(restart_count):
        server.wait_until(
            lambda: (state := get_info())["load"]["restarts"] == restart_count and state["status"] == "ok"
        )

    if get_info()["kernel"]["name"] == "stock":
        pytest.skip("the custom kernels do not run on this machine")
    initial_restart_count = get_info()["load"]["restarts"]
    for crash_count in range(1, 4):
        server.find_children("engine")[0].send_signal(signal.SIGUSR1)  # as fatal as SIGSEGV, with no core file
        wait_for_restart(initial_restart_count + crash_count)
    assert get_info()["kernel"]["name"] == "stock" and "crashed 3 times" in get_info()["kernel"]["note"]
    body = {"prompt": "1, 2, 3, 4,", "raw": True, "temperature": 0, "max_tokens": 2}
    assert server.post("/generate", body).json()["text"] == " 5"
