"""Builds llama-server from the llama.cpp source that tokenweir uses, and starts either server."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass

import psutil

from server.backend.resources import count_usable_cores
from server.models.resolver import resolve_model
from server.paths import get_cache_directory
from tests.archive import get_llama_cpp_source
from tests.servers import ROOT

BATCHED_FLAGS = ["-np", "16", "-kvu", "-c", "32768", "-fa", "on"]
SETTINGS = {"defaults": [], "batched": BATCHED_FLAGS, "batched+drafts": [*BATCHED_FLAGS, "--spec-default"]}


def resolve_gguf(spec):
    return resolve_model(spec).shards[0]


def build_target(target):
    source = get_llama_cpp_source()
    directory = get_cache_directory("peer") / f"build-{source.parent.parent.name}"
    if not (directory / "bin" / target).exists():
        print(f"Building {target}, once. It takes about 7 minutes on two cores.", flush=True)
        options = [
            "CMAKE_BUILD_TYPE=Release",
            "LLAMA_BUILD_TESTS=OFF",
            "LLAMA_OPENSSL=OFF",
            "LLAMA_USE_PREBUILT_UI=OFF",
        ]
        subprocess.run(["cmake", "-S", source, "-B", directory, *(f"-D{option}" for option in options)], check=True)
        subprocess.run(["cmake", "--build", directory, "--target", target, "-j", str(os.cpu_count())], check=True)
    return directory / "bin" / target


@dataclass
class RunningServer:
    port: int
    pid: int
    is_tokenweir: bool
    ready_seconds: float = 0

    def request(self, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=600) as response:
            return response.read()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def get_memory_mb(self):
        """Return the proportional set size of the server and all its child processes."""
        process = psutil.Process(self.pid)
        return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True))) / 1e6


@contextlib.contextmanager
def _start_process(command, is_tokenweir):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start_time = time.perf_counter()
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], cwd=ROOT, **discard_output) as process:
        try:
            server = RunningServer(port, process.pid, is_tokenweir)
            while not server.ready_seconds:
                assert process.poll() is None, f"{command} exited"
                time.sleep(0.02)
                with contextlib.suppress(OSError):
                    server.request("/health")
                    server.ready_seconds = time.perf_counter() - start_time
            yield server
        finally:
            process.kill()


def start_llama_server(model, *flags):
    return _start_process(
        [build_target("llama-server"), "-m", model, "-t", count_usable_cores(), *flags], is_tokenweir=False
    )


def start_tokenweir(model, *flags):
    return _start_process([sys.executable, "run.py", "-p", model, *flags], is_tokenweir=True)
