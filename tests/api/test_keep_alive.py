"""Keep-alives on the streams of /generate and OpenAI's completion routes."""

import pytest

from tests.api.canned_server import KEEP_ALIVE_SECONDS

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "Hi"}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
    ],
)
def test_a_silent_stream_gets_keep_alives(canned, path, body):
    server, engine = canned
    engine.enqueue("Hello", delay=4 * KEEP_ALIVE_SECONDS)
    before, _, after = server.post(path, body | {"stream": True}).body.partition(b"Hello")
    assert b": keep-alive\n\n" in before and after.endswith(b"data: [DONE]\n\n")


def test_a_plain_text_stream_gets_none(canned):
    server, engine = canned
    engine.enqueue("Hello", delay=4 * KEEP_ALIVE_SECONDS)
    assert server.post("/generate", {"prompt": "Hi", "stream": True}, {"Accept": "text/plain"}).body == b"Hello"
