"""A streaming chat client that parses nothing until a response ends, because it shares the cores with the server."""

import asyncio
import contextlib
import itertools
import time
from dataclasses import dataclass

import orjson

SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


@dataclass
class Completion:
    text: str
    token_count: int


class _StreamCollector(asyncio.Protocol):
    def __init__(self):
        self.data, self.arrival_times, self.ended = bytearray(), [], asyncio.Event()

    def data_received(self, data):
        self.data += data
        self.arrival_times.append(time.perf_counter())
        if self.data.endswith(b"\r\n0\r\n\r\n"):
            self.ended.set()

    def connection_lost(self, _):
        self.ended.set()


def _open_chat_stream(port, messages, max_tokens, **fields):
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"messages": messages, "max_tokens": max_tokens, **stream, **SAMPLING, **fields}
    return open_stream(port, "/v1/chat/completions", orjson.dumps(body))


@contextlib.asynccontextmanager
async def open_stream(port, path, body):
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    transport, collector = await asyncio.get_running_loop().create_connection(_StreamCollector, "127.0.0.1", port)
    with contextlib.closing(transport):
        transport.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        yield collector


async def measure_max_stream_gap(port, conversations, action):
    """Start a stream for each of `conversations`. Return their longest gap, in seconds, while `action()` runs."""

    async def wait_for_two_reads():
        for stream, read_count in [(stream, len(stream.arrival_times)) for stream in streams]:
            while len(stream.arrival_times) < read_count + 2:
                assert not stream.ended.is_set(), f"a stream ended too soon: {stream.data[-300:]}"
                await asyncio.sleep(0.005)

    async with contextlib.AsyncExitStack() as stack:
        stream_contexts = (_open_chat_stream(port, messages, 3000, ignore_eos=True) for messages in conversations)
        streams = [await stack.enter_async_context(context) for context in stream_contexts]
        await wait_for_two_reads()  # the head, and a first event
        await wait_for_two_reads()
        start_time = time.perf_counter()
        await action()
        await wait_for_two_reads()
    intervals = (interval for stream in streams for interval in itertools.pairwise(stream.arrival_times))
    return max(later - earlier for earlier, later in intervals if later > start_time)


async def send_chat(port, messages, max_tokens, **fields):
    async with _open_chat_stream(port, messages, max_tokens, **fields) as collector:
        await collector.ended.wait()
    assert collector.data.startswith(b"HTTP/1.1 200"), collector.data
    events = [orjson.loads(line[6:]) for line in collector.data.split(b"\n") if line.startswith(b"data: {")]
    assert "usage" in events[-1], events[-1]
    text = "".join(choice["delta"].get("content") or "" for event in events for choice in event.get("choices", ()))
    return Completion(text, events[-1]["usage"]["completion_tokens"])


async def run_closed_loop(client_count, requests):
    """Await the coroutines in `requests`, `client_count` at a time. Return the sum of their results per second."""
    requests = iter(requests)

    async def run_client():
        return sum([await request for request in requests])

    start_time = time.perf_counter()
    return sum(await asyncio.gather(*(run_client() for _ in range(client_count)))) / (time.perf_counter() - start_time)
