"""The soak test's requests and client behaviours."""

import contextlib
import itertools
import json
import socket
import time

from tests.servers import read_events

TOPICS = ["rivers", "bread", "the Moon", "chess", "bees", "trains"]
SYSTEM_PROMPT = "You are a patient teacher who answers in plain words, with one example each time. " * 4
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 20}, "fun": {"type": "boolean"}},
    "required": ["topic", "fun"],
    "additionalProperties": False,
}
POST = b"POST /generate HTTP/1.1\r\nHost: localhost\r\n"
MALFORMED_REQUESTS = [
    b"\x16\x03\x01 nonsense\r\n\r\n",
    POST + b"Content-Length: -1\r\n\r\n",
    POST + b"Content-Length: 99999999999\r\n\r\n",
    POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    POST + b'Content-Length: 10\r\n\r\n{"prompt":',
    POST + b'Content-Length: 20\r\n\r\n{"prompt":[9999999]}',
]


class RejectedError(Exception):
    """The queue was full."""


def generate_requests(rng, count):
    """Yield `count` seeded requests, as (path, body), that cover the generation routes and features."""
    for index in range(count):
        question = f"Tell me about {rng.choice(TOPICS)} and {rng.choice(TOPICS)}."
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        path, body = [
            ("/generate", {"prompt": question}),
            ("/v1/chat/completions", {"messages": messages, "presence_penalty": 0.5}),
            ("/v1/completions", {"prompt": [question, "1, 2, 3,"], "repeat_penalty": 1.1}),
            ("/generate", {"prompt": question, "json_schema": SCHEMA}),
            ("/v1/chat/completions", {"messages": messages[1:], "n": 2}),
            ("/generate", {"messages": messages, "stop": [" of the", ".\n"], "progress": True}),
        ][index % 6]
        yield path, body | {"seed": rng.randrange(1 << 32), "max_tokens": rng.randint(8, 48)}


def collect_choices(events):
    """Return {index: [text, finish reasons]} from the stream events, or the single response, of any route."""
    choices = {}
    for event in events:
        assert "error" not in event, event
        for choice in event.get("choices", [event]):
            entry = choices.setdefault(choice.get("index", 0), ["", []])
            entry[0] += choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""
            entry[1] += filter(None, [choice.get("finish_reason")])
    return choices


@contextlib.contextmanager
def open_response(server, path, body, source):
    with contextlib.closing(server.send("POST", path, body, source=source)) as connection:
        response = connection.getresponse()
        if response.status != 200:
            error = json.load(response)["error"]
            assert error["code"] == "server_busy" and response.headers["Retry-After"], error
            raise RejectedError
        yield response


def request_non_streaming(server, path, body, source, rng):
    with open_response(server, path, body, source) as response:
        return collect_choices([json.load(response)])


def request_streaming(server, path, body, source, rng):
    with open_response(server, path, body | {"stream": True}, source) as response:
        return collect_choices(read_events(response))


def read_slowly(server, path, body, source, rng):
    """Request logprobs, which make the stream large, and delay reading it."""
    logprob_fields = {} if "json_schema" in body else {"logprobs": 20}  # changes forced text's tokenization
    with open_response(server, path, body | {"stream": True} | logprob_fields, source) as response:
        time.sleep(rng.uniform(0.5, 3))
        return collect_choices(read_events(response))


def read_many_choices_slowly(server, path, body, source, rng):
    """Request about 12 MB of events and read few of them, so that the server must apply backpressure."""
    large_body = {"prompt": "1, 2, 3,", "n": 64, "max_tokens": 128, "ignore_eos": True, "logprobs": 20, "stream": True}
    with open_response(server, "/v1/completions", large_body | {"seed": body["seed"]}, source) as response:
        for event in itertools.islice(read_events(response), rng.randint(1, 3)):
            assert "error" not in event, event
            time.sleep(rng.uniform(1, 4))


def request_many_choices(server, path, body, source, rng):
    large_body = {"prompt": "1, 2, 3,", "n": 32, "max_tokens": 2, "ignore_eos": True, "logprobs": 20, "echo": True}
    with open_response(server, "/v1/completions", large_body | {"seed": body["seed"]}, source) as response:
        choice_logprobs = [choice["logprobs"]["token_logprobs"] for choice in json.load(response)["choices"]]
    assert len(choice_logprobs) == 32 and all(
        logprobs[:-2] == choice_logprobs[0][:-2] and len(logprobs) == len(choice_logprobs[0])
        for logprobs in choice_logprobs
    )


def disconnect_early(server, path, body, source, rng):
    with contextlib.closing(server.send("POST", path, body | {"stream": rng.random() < 0.5}, source=source)):
        time.sleep(rng.expovariate(3))


def send_malformed(server, path, body, source, rng):
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        connection.sendall(rng.choice(MALFORMED_REQUESTS))
        status = connection.makefile("rb").readline()
    assert status.startswith((b"HTTP/1.1 4", b"HTTP/1.1 503")), status


# Each behaviour's sampling weight. One that returns choices has them compared with the reference.
BEHAVIOURS = {request_non_streaming: 3, request_streaming: 4, read_slowly: 1, disconnect_early: 1, send_malformed: 1}
BEHAVIOURS |= {read_many_choices_slowly: 0.5, request_many_choices: 0.3}
