"""The latency of /health while other connections are idle, slow or heavy: `make bench ARGS="idle [LOAD ...]"`."""

import argparse
import contextlib
import http.client
import itertools
import json
import multiprocessing
import resource
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests import servers

TARGET_MS = 50
POST = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
SENDER_COUNT = 16


def hold_connections(port, count, ready, request_prefixes):
    """Open `count` connections that cycle through `request_prefixes`. If those are not empty, add a byte a second."""
    sockets = []
    for prefix in itertools.islice(itertools.cycle(request_prefixes), count):
        sockets.append(socket.create_connection(("127.0.0.1", port)))
        sockets[-1].sendall(prefix)
    ready.set()
    while True:
        for offset in range(100):
            for connection in sockets[offset::100] if any(request_prefixes) else []:
                connection.send(b"a")
            time.sleep(0.01)


def send_repeatedly(port, ready, data):
    def send_forever(_):
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(data)
                connection.recv(1)

    ready.set()
    list(ThreadPoolExecutor(SENDER_COUNT).map(send_forever, range(SENDER_COUNT)))


def open_idle_connections(port, count, ready):
    hold_connections(port, count, ready, [b""])


def send_slowly(port, count, ready):
    hold_connections(port, count, ready, [POST + b"X-Slow: ", POST + b"Content-Length: 100000\r\n\r\n"])


def build_invalid_request(document):
    """Return a request that is parsed completely, and then rejected before it reaches a tokenizer worker."""
    body = json.dumps({**document, "unknown": 1}, separators=(",", ":")).encode()
    return POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def send_large_bodies(port, _, ready):
    send_repeatedly(port, ready, build_invalid_request({"text": "a " * 4_000_000}))


def send_long_prompts(port, _, ready):
    """Make the engine prefill prompts that fill the context, while sending bodies near the size limit."""

    def post_prompt(prompt):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/generate", json.dumps({"prompt": prompt, "max_tokens": 1}))
            return connection.getresponse().status

    ThreadPoolExecutor(1).map(post_prompt, [f"{number} " + "word " * 3900 for number in range(100)])
    ready.set()
    while True:
        assert post_prompt("a " * 4_000_000) == 400


def send_dense_bodies(port, _, ready):
    send_repeatedly(port, ready, build_invalid_request({"messages": [{"role": "user", "content": "a"}] * 270_000}))


def send_tiny_chunks(port, _, ready):
    send_repeatedly(
        port, ready, POST + b"Transfer-Encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 1_000_000 + b"0\r\n\r\n"
    )


LOADS = {
    "idle": open_idle_connections,
    "trickling": send_slowly,
    "long_prompt": send_long_prompts,
    "large_bodies": send_large_bodies,
    "tiny_chunks": send_tiny_chunks,
    "dense_bodies": send_dense_bodies,
}
# Parsing one dense body takes longer than TARGET_MS. That load runs last, because it leaves a backlog.
LOADS_WITHOUT_TARGET = {"dense_bodies"}


def probe_health(port, seconds):
    """Request /health for `seconds`, on a new connection each time as monitors do. Return the latencies in ms."""
    times, deadline = [], time.monotonic() + seconds
    while (start := time.monotonic()) < deadline:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        times.append((time.monotonic() - start) * 1000)
        time.sleep(0.01)
    return times


def measure_load(server, name, connections, seconds):
    ready, api_server = multiprocessing.Event(), psutil.Process(server.process.pid)
    load = multiprocessing.Process(target=LOADS[name], args=(server.port, connections, ready), daemon=True)
    load.start()
    try:
        assert ready.wait(60), "the load did not start"
        times = probe_health(server.port, seconds)
        assert load.is_alive(), "the load ended early"
        p99 = statistics.quantiles(times, n=100, method="inclusive")[98]
        figures = [statistics.median(times), p99, max(times), api_server.memory_info().rss / 1e6]
        print(f"{name:14}", *(f"{figure:9.1f}" for figure in figures), f"{api_server.num_fds():12}", flush=True)
    finally:
        load.kill()
        load.join()
    return p99


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", default=list(LOADS), help=", ".join(LOADS))
    parser.add_argument("--connections", type=int, default=5000, help="how many are idle or trickling")
    parser.add_argument("--seconds", type=float, default=10, help="for each load; a trickle is dropped after 30")
    options = parser.parse_args()
    if unknown := set(options.loads) - set(LOADS):
        parser.error(f"there is no load {unknown.pop()}")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print(f"{'load':14} median ms    p99 ms    max ms    RSS MB  descriptors")
    with servers.start_server("--tokens", 4096) as server:
        p99 = {name: measure_load(server, name, options.connections, options.seconds) for name in options.loads}
    if missed := [name for name in p99 if p99[name] >= TARGET_MS and name not in LOADS_WITHOUT_TARGET]:
        sys.exit(f"The target is {TARGET_MS} ms at the 99th percentile, and {', '.join(missed)} missed it.")


if __name__ == "__main__":
    main()
