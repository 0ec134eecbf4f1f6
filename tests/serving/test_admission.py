"""The queue capacity, the concurrency limit and round robin between clients, on a scripted engine."""

import contextlib
import http.client
import json
import socket
from collections import Counter

import pytest

from tests.servers import read_events, wait_until
from tests.serving import scripted_engine


def wait_for_load(server, running, waiting):
    wait_until(lambda: ((load := server.get_load())["running"], load["waiting"]) == (running, waiting))


def start_blocked_request(server, scripts, source="127.0.0.1", **fields):
    """Queue a stream that blocks after its first token until scripts.release(), and return its body and response."""
    request = scripts.write_script(wait=1) | {"stream": True} | fields
    return request, server.send("POST", "/generate", request, source=source).getresponse()


def finish_requests(scripts, blocked):
    scripts.release(*(request for request, _ in blocked))
    assert [list(read_events(response))[-1]["finish_reason"] for _, response in blocked] == ["stop"] * len(blocked)


def test_a_request_above_the_concurrency_limit_and_queue_capacity_is_rejected(scripted):
    server, scripts = scripted
    before = len(scripts.get_started_seeds())
    blocked = [start_blocked_request(server, scripts) for _ in range(5)]
    wait_for_load(server, 2, 3)
    for path in ("/generate", "/v1/chat/completions"):
        rejected = server.post(path, scripts.write_script() | {"stream": True})
        assert (rejected.status, rejected.json()["error"]["code"]) == (503, "server_busy")
        assert int(rejected.headers["Retry-After"]) >= 1
    assert server.get("/health").status == 200
    assert wait_until(lambda: scripts.get_started_seeds()[before + 1 :]) == [blocked[1][0]["seed"]]
    finish_requests(scripts, blocked)
    assert scripts.get_started_seeds()[before:] == [request["seed"] for request, _ in blocked]
    wait_for_load(server, 0, 0)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("disconnect", [lambda sock: sock.close(), lambda sock: sock.shutdown(socket.SHUT_WR)])
def test_a_client_disconnect_removes_its_running_or_queued_request(scripted, stream, disconnect):
    server, scripts = scripted
    connections = []
    for count in range(1, 4):
        connections.append(server.send("POST", "/generate", scripts.write_script(wait=1) | {"stream": stream}))
        wait_for_load(server, min(count, 2), count // 3)
    for remaining_count in (2, 1, 0):
        disconnect(connections[remaining_count].sock)
        wait_for_load(server, remaining_count, 0)


def test_a_stream_reports_its_queue_position_with_progress(scripted):
    server, scripts = scripted
    blocked = [start_blocked_request(server, scripts) for _ in range(3)]
    events = server.stream("/generate", scripts.write_script() | {"progress": True})
    assert next(events) == {"progress": {"stage": "queue", "position": 2}}
    finish_requests(scripts, blocked[:1])
    assert next(events) == {"progress": {"stage": "queue", "position": 1}}
    finish_requests(scripts, blocked[1:])
    assert next(events)["progress"]["stage"] == "prompt"
    assert list(events)[-1]["finish_reason"] == "stop"


@pytest.mark.parametrize("batch_fields", [{"prompt": ["a"] * 30}, {"prompt": "a", "n": 30}])
def test_a_batch_above_the_queue_capacity_is_admitted_within_the_concurrency_limit(scripted, threads, batch_fields):
    server, scripts = scripted
    request = scripts.write_script(wait=1)
    before = len(scripts.get_started_seeds())
    response_future = threads.submit(server.post, "/v1/completions", batch_fields | {"seed": request["seed"]})
    wait_until(lambda: len(scripts.get_started_seeds()) >= before + 2)
    assert server.get_load()["running"] == 2 == len(scripts.get_started_seeds()) - before
    scripts.release(request)
    assert [choice["index"] for choice in response_future.result().json()["choices"]] == list(range(30))


@pytest.mark.parametrize("choice_count", [1, 32])
def test_a_client_that_stops_reading_suspends_its_generation_and_loses_nothing(scripted, choice_count):
    server, scripts = scripted
    length = 960 // min(choice_count, 8)
    fields = {"n": choice_count, "logprobs": True, "top_logprobs": 20, "stream": True}
    request = scripts.write_script(" a" * length) | fields
    before = server.get_load()["generated_tokens"]
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.sock.connect(("127.0.0.1", server.port))
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        unread_response = connection.getresponse()
        wait_for_load(server, 0, 1)
        assert server.get_load()["generated_tokens"] - before < 700
        assert server.post("/generate", scripts.write_script("served")).json()["text"] == "served"
        texts, logprob_counts = Counter(), Counter()
        for (choice,) in (event["choices"] for event in read_events(unread_response)):
            texts[choice["index"]] += choice["delta"].get("content", "").count(" a")
            logprob_counts[choice["index"]] += len((choice["logprobs"] or {}).get("content", ()))
    assert texts == logprob_counts == dict.fromkeys(range(choice_count), length)


@pytest.mark.parametrize("batch_fields", [{"prompt": "a", "n": 32}, {"prompt": ["a"] * 512}])
def test_a_request_starts_at_once_beside_a_large_one_from_the_same_client(scripted, threads, batch_fields):
    server, scripts = scripted
    request = scripts.write_script("one two three", wait=2)
    response = threads.submit(server.post, "/v1/completions", batch_fields | {"seed": request["seed"]})
    wait_until(lambda: server.get_load()["running"] == 2)
    assert server.post("/generate", scripts.write_script("served")).json()["text"] == "served"
    scripts.release(request)
    assert {choice["text"] for choice in response.result().json()["choices"]} == {"one two three"}


def test_a_short_request_preempts_a_running_one_which_then_resumes(scripted):
    server, scripts = scripted
    blocked = [start_blocked_request(server, scripts) for _ in range(3)]
    wait_until(lambda: blocked[1][0]["seed"] in scripts.get_started_seeds())
    short_request = scripts.write_script("served") | {"max_tokens": 8}
    assert server.post("/generate", short_request).json()["text"] == "served"
    wait_until(lambda: scripts.get_started_seeds()[-2:] == [short_request["seed"], blocked[1][0]["seed"]])
    scripts.release(*(request for request, _ in blocked))
    texts = {"".join(event.get("text", "") for event in read_events(response)) for _, response in blocked}
    assert texts == {"one two three four five six seven eight nine ten"}


def test_a_response_that_cannot_be_buffered_is_rejected(scripted):
    server, _ = scripted
    body = {"prompt": [" a" * 1000] * 16, "n": 128, "echo": True, "logprobs": 5, "max_tokens": 1}
    response = server.post("/v1/completions", body)
    assert (response.status, response.json()["error"]["code"]) == (400, "response_too_large")


def test_clients_are_served_round_robin_and_one_cannot_fill_the_queue():
    flags = ["--batch", 1, "--queue", 8, "--queue-per-client", 3]
    with scripted_engine.start_scripted_server(*flags) as (server, scripts):
        blocked = [start_blocked_request(server, scripts) for _ in range(4)]
        rejected = server.post("/generate", scripts.write_script())
        assert (rejected.status, rejected.json()["error"]["code"]) == (429, "client_queue_full")
        blocked.append(start_blocked_request(server, scripts, source="127.0.0.2"))
        finish_requests(scripts, blocked)
        assert scripts.get_started_seeds() == [blocked[index][0]["seed"] for index in (0, 1, 4, 2, 3)]


def test_the_request_timeout_covers_waiting_and_running():
    with scripted_engine.start_scripted_server("--batch", 1, "--request-timeout", 2) as (server, scripts):
        _, running = start_blocked_request(server, scripts)
        waiting = server.post("/generate", scripts.write_script(wait=0))
        assert (waiting.status, waiting.json()["error"]["code"]) == (504, "request_timeout")
        assert "2 seconds" in waiting.json()["error"]["message"]
        first, last = read_events(running)
        assert (first, last["error"]["code"]) == ({"text": "one"}, "request_timeout")
        wait_for_load(server, 0, 0)
        partial = server.post("/v1/chat/completions", scripts.write_script(wait=2) | {"n": 2}).json()["choices"]
        assert [(choice["message"]["content"], choice["finish_reason"]) for choice in partial] == [
            ("one two", "length"),
            ("", "length"),
        ]
        wait_for_load(server, 0, 0)
