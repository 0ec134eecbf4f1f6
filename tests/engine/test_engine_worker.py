"""Tests of the engine process."""

import errno
import fcntl
import os
import resource
import shutil
import socket
import subprocess
import sys
from unittest import mock

import llama_cpp
import msgspec
import pytest

from server.ipc.channel import FRAME_HEADER, encode_frame
from server.ipc.engine_messages import CancelRequest, EngineConfig, EngineEmbedRequest, FromEngineMessage
from server.workers import engine_worker
from tests import servers
from tests.engine.driver import Driver, make_request, make_tokens, open_model


@pytest.fixture
def high_descriptors():
    """Yield a socket pair with a descriptor above 1023, as a busy API server gives to a restarted engine."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket, socket.socket(fileno=fcntl.fcntl(child_socket, fcntl.F_DUPFD, 1500)) as high:
        child_socket.close()
        yield parent_socket, high
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_engine_serves_without_the_kernels_package_on_any_descriptor_and_exits_with_its_parent(
    tiny_path, tmp_path, high_descriptors
):
    shutil.copytree(servers.ROOT / "server", tmp_path / "server", ignore=shutil.ignore_patterns("kernels"))
    parent_socket, child_socket = high_descriptors
    command = [sys.executable, "-m", "server.workers.engine_worker", str(child_socket.fileno())]
    environment = {**os.environ, "TOKENWEIR_CACHE": str(tmp_path)}
    request = make_request(1, make_tokens(1, 10), 5)

    def receive():
        (length,) = FRAME_HEADER.unpack(parent_socket.recv(FRAME_HEADER.size, socket.MSG_WAITALL))
        return msgspec.msgpack.decode(parent_socket.recv(length, socket.MSG_WAITALL), type=FromEngineMessage)

    with (
        subprocess.Popen(command, cwd=tmp_path, env=environment, pass_fds=[child_socket.fileno()]) as child,
        parent_socket,
    ):
        child_socket.close()
        messages = (
            EngineConfig([str(tiny_path)], thread_count=1),
            make_request(2, [5], 999),
            CancelRequest(2),
            make_request(3, [], 1),
            EngineEmbedRequest(4, [5]),
            request,
        )
        parent_socket.sendall(b"".join(map(encode_frame, messages)))
        info, outputs = receive(), []
        while not any(output.id == 1 and output.finish_reason for output in outputs):
            outputs += (step := receive()).outputs
    assert child.returncode == 0
    assert (info.kernels, info.kernels_note) == ("stock", "the custom kernels are not installed")
    assert {output.id: output.finish_reason for output in outputs} == {1: "length", 3: "error", 4: "error"}
    assert step.stats.kv_used == 0
    with open_model(tiny_path) as ggml_model, Driver(ggml_model) as driver:
        assert [token for output in outputs for token in output.new_tokens] == driver.run(request)[0].new_tokens


def test_a_cpu_build_reports_no_offload_and_a_missing_model_reveals_no_path(tiny_path, tmp_path):
    path = shutil.copy(tiny_path, tmp_path / "private.gguf")
    with servers.start_server("--gpu-layers", 8, "--kernels", "stock", "--tokenizer-workers", 1, model=path) as server:
        offloaded = server.get("/info").json()["kernel"]["gpu_layers"]
        assert bool(offloaded) == llama_cpp.llama_supports_gpu_offload()
        assert ("--gpu-layers has no effect" in server.read_log()) == (not offloaded)

        path.unlink()
        server.find_children("engine")[0].kill()
        server.wait_until(lambda: "Cannot reload the model" in server.read_log())
        health = server.get("/health")
    assert health.status == 503 and b"cannot be loaded" in health.body
    assert tmp_path.name.encode() not in health.body


def test_the_engine_serves_without_a_writable_cache(tiny_path):
    with servers.start_server(model=tiny_path, env={"TOKENWEIR_CACHE": f"{tiny_path}/not-a-directory"}) as server:
        response = server.post("/generate", {"prompt": "a", "raw": True, "max_tokens": 3, "ignore_eos": True})
        assert response.json()["usage"]["completion_tokens"] == 3
        assert server.read_log().count("TOKENWEIR_CACHE") == 1 and "kernels are off" not in server.read_log()


def test_a_full_disk_is_reported_as_a_startup_failure(monkeypatch):
    channel = mock.Mock(receive=lambda: EngineConfig([]))
    monkeypatch.setattr(engine_worker, "ParentChannel", lambda _: channel)
    monkeypatch.setattr(engine_worker, "start_runners", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    engine_worker.main()
    (failed,) = channel.send.call_args.args
    assert f"No space left. Free disk space for {engine_worker.JIT_CACHE_DIRECTORY}" in failed.reason
