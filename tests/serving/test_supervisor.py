"""A real server's recovery from crashes and hangs, and its handling of signals."""

import signal

import psutil
import pytest

from tests.servers import read_events, wait_until
from tests.serving import scripted_engine

TEXT = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"


def join_text(events):
    return "".join(event.get("text", "") for event in events)


def open_stream(server, request):
    return read_events(server.send("POST", "/generate", request | {"stream": True}).getresponse())


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_external_kills_fail_no_request_and_cause_no_kernel_fallback():
    with scripted_engine.start_scripted_server("--batch", 1) as (server, scripts):
        running, waiting = scripts.write_script(TEXT, wait=4), scripts.write_script(TEXT)
        streams = [open_stream(server, request) for request in (running, waiting)]
        assert join_text(next(streams[0]) for _ in range(4)) == "one two three four"
        for kill_count in range(1, 4):
            server.find_children("scripted")[0].kill()
            wait_until(lambda: len(scripts.get_started_seeds()) > kill_count)  # noqa: B023
        scripts.release(running)
        remaining_events = list(streams[0])
        assert "one two three four" + join_text(remaining_events) == TEXT == join_text(streams[1])
        assert remaining_events[-1]["usage"]["completion_tokens"] == 16
        info = server.get("/info").json()
        assert (info["load"]["restarts"], info["kernel"]["name"]) == (3, "scripted")


@pytest.mark.parametrize(("fault", "restarts"), [("crash", 2), ("hang", 2), ("kill", 5)])
def test_only_the_request_that_repeatedly_crashes_the_engine_fails(fault, restarts):
    with scripted_engine.start_scripted_server(*["--engine-timeout", 2] * (fault == "hang")) as (server, scripts):
        other_requests = [scripts.write_script(TEXT, wait=2) for _ in range(3)]
        streams = [open_stream(server, request) for request in other_requests]
        faulty_stream = open_stream(server, scripts.write_script(TEXT, **{fault: 5}))
        wait_until(lambda: server.get_load()["restarts"] >= min(restarts - 2, 2) + (fault != "kill"))
        scripts.release(*other_requests)
        *sent, last = faulty_stream
        assert join_text(sent) == "one two three four five"
        assert last["error"]["code"] == "engine_error" and "crashed the engine twice" in last["error"]["message"]
        assert [join_text(stream) for stream in streams] == [TEXT] * 3
        assert server.post("/generate", scripts.write_script(TEXT)).json()["text"] == TEXT
        assert server.get_load()["restarts"] == restarts


def test_repeated_crashes_fall_back_to_ggml_kernels_and_report_it():
    with scripted_engine.start_scripted_server() as (server, scripts):
        for _ in range(2):
            response = server.post("/generate", scripts.write_script(crash=0))
            assert (response.status, response.json()["error"]["code"]) == (500, "engine_error")
        assert server.post("/generate", scripts.write_script()).status == 200
        kernel = server.get("/info").json()["kernel"]
        assert kernel["name"] == "stock" and "crashed 3 times" in kernel["note"]
        assert "fell back to stock" in server.read_log()


def test_health_and_accepted_requests_fail_while_the_engine_cannot_restart():
    with scripted_engine.start_scripted_server("--batch", 1) as (server, scripts):
        accepted, late = scripts.write_script(TEXT, wait=2), scripts.write_script()
        streams = [open_stream(server, accepted) for _ in range(3)]  # one runs and two are queued
        (scripts.directory / "broken").touch()
        server.find_children("scripted")[0].kill()
        wait_until(lambda: server.get("/health").json()["status"] == "restarting")
        health = wait_until(lambda: (response := server.get("/health")).json()["status"] == "failed" and response)
        assert health.status == 503 and "exited with status 3" in health.json()["error"]["message"]
        assert server.post("/generate", late).json()["error"]["code"] == "engine_failed"
        assert [list(stream)[-1]["error"]["code"] for stream in streams] == ["engine_failed"] * 3
        (scripts.directory / "broken").unlink()
        wait_until(lambda: server.get("/health").status == 200)
        assert server.post("/generate", scripts.write_script(TEXT)).json()["text"] == TEXT


def test_health_is_503_while_no_tokenizer_worker_can_start_and_recovers_with_no_request():
    with scripted_engine.start_scripted_server() as (server, scripts):
        (scripts.directory / "broken-tokenizer").touch()
        server.find_children("tokenizer")[0].kill()
        for response in (server.post("/tokenize", {"text": "a"}), server.get("/health")):
            assert (response.status, response.json()["error"]["code"]) == (503, "tokenizer_unavailable")
        (scripts.directory / "broken-tokenizer").unlink()
        wait_until(lambda: server.get("/health").status == 200)
        assert server.post("/generate", scripts.write_script(TEXT)).json()["text"] == TEXT


def test_a_template_that_hangs_fails_alone_and_its_worker_is_replaced(threads):
    endless_template = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with scripted_engine.start_scripted_server("--tokenizer-timeout", 5, "--allow-request-templates") as (
        server,
        scripts,
    ):
        request = scripts.write_script(TEXT)
        hung = threads.submit(server.post, "/generate", request | {"chat_template": endless_template})
        wait_until(lambda: server.get_load()["waiting"])
        assert server.post("/generate", request).json()["text"] == TEXT
        assert (hung.result().status, hung.result().json()["error"]["code"]) == (504, "tokenizer_timeout")
        wait_until(lambda: b"text_worker_restarts_total 1.0" in server.get("/metrics").body)
        assert server.post("/generate", request).json()["text"] == TEXT


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_accepted_requests_and_exits_0(signal_number):
    with scripted_engine.start_scripted_server("--batch", 1) as (server, scripts):
        requests = [scripts.write_script(TEXT, wait=2) for _ in range(2)]
        streams, children = [open_stream(server, request) for request in requests], server.find_children()
        for process in (server.process, *children):  # as a terminal or systemd does
            process.send_signal(signal_number)
        wait_until(lambda: server.get("/health").json()["status"] == "draining")
        assert server.post("/generate", requests[0]).status == 503
        scripts.release(*requests)
        assert [join_text(stream) for stream in streams] == [TEXT] * 2
        assert server.process.wait(60) == 0
        assert all(map(has_exited, children)) and "Traceback" not in server.read_log()


def test_a_request_that_exceeds_the_grace_period_gets_shutting_down():
    with scripted_engine.start_scripted_server("--grace", 0.2) as (server, scripts):
        stream = open_stream(server, scripts.write_script(wait=2))
        server.process.terminate()
        assert list(stream)[-1]["error"]["code"] == "shutting_down"
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("second_signal", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_second_signal_exits_immediately_and_no_child_outlives_the_api_server(second_signal, status):
    with scripted_engine.start_scripted_server("--grace", 600) as (server, scripts):
        stream, children = open_stream(server, scripts.write_script(hang=1)), server.find_children()
        assert next(stream) == {"text": "one"} and len(children) == 2
        server.process.terminate()
        wait_until(lambda: "Stopping" in server.read_log())
        server.process.send_signal(second_signal)
        assert server.process.wait(60) == status
        wait_until(lambda: all(map(has_exited, children)))
