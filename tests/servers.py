"""Starts real servers for tests, and sends requests to them."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def wait_until(condition, timeout=120):
    """Poll `condition()` for up to `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return value


def read_events(response):
    """Yield the JSON of each server-sent event as it arrives, and assert that [DONE] or an error ends the stream."""
    event = {}
    for line in response:
        if line == b"data: [DONE]\n":
            assert response.read() == b"\n"
            return
        if line.startswith(b"data: "):
            yield (event := json.loads(line[6:].decode()))
    assert "error" in event, "the stream ended early"


@dataclass
class HttpResponse:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body.decode())


@dataclass
class ServerProcess:
    process: subprocess.Popen
    log_path: Path
    url: str = ""
    port: int = 0

    def read_log(self):
        return self.log_path.read_text()

    def send(self, method, path, body=None, headers=None, source="127.0.0.1"):
        """Return the connection, with the response unread. A `body` that is not bytes is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120, source_address=(source, 0))
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, headers or {})
        return connection

    def request(self, method, path, body=None, headers=None, **options):
        with contextlib.closing(self.send(method, path, body, headers, **options)) as connection:
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None, **options):
        return self.request("POST", path, body, headers, **options)

    def stream(self, path, body, headers=None, **options):
        """Yield the events of a streaming request. Closing the generator closes the socket."""
        with contextlib.closing(self.send("POST", path, {**body, "stream": True}, headers, **options)) as connection:
            response = connection.getresponse()
            assert response.status == 200, response.read()
            yield from read_events(response)

    def get_load(self):
        return self.get("/info").json()["load"]

    def find_children(self, name=""):
        """Return the live child processes whose module name contains `name`, such as "engine" or "tokenizer"."""
        children = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "-m" in (arguments := child.cmdline()) and name in arguments[arguments.index("-m") + 1]:
                    children.append(child)
        return children

    def wait_until(self, condition):
        def check_condition():
            assert self.process.poll() is None, f"the server exited:\n{self.read_log()}"
            return condition()

        return wait_until(check_condition, timeout=280)


@contextlib.contextmanager
def start_server(*flags, model=MODEL, wait=True, env=None, program=("run.py",), cwd=ROOT):
    """Run a server on a free port. With `wait` false, yield once it listens, when the model may still be loading."""
    command = [sys.executable, *program, "-p", str(model), "--port", "0", "-t", "1", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, cwd=cwd, stdout=log, stderr=log, env={**os.environ, **(env or {})})
        server = ServerProcess(process, Path(log.name))
        try:
            match = server.wait_until(lambda: re.search(r"Listening on (https?://\S+:(\d+))", server.read_log()))
            server.url, server.port = match[1], int(match[2])
            if wait:
                server.wait_until(lambda: "Serving " in server.read_log())
            yield server
        finally:
            process.send_signal(signal.SIGKILL)  # its workers exit with it
            process.wait()
