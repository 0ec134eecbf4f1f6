"""The real model on a real Ray cluster of two nodes. The tests share it, and the last ones shut it down."""

import contextlib
import ipaddress
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

from tests import servers
from tests.api.conftest import client  # noqa: F401  (the tests imported below run again through the cluster)
from tests.api.native.test_generate import (
    test_a_schema_is_enforced,  # noqa: F401
    test_prefill_progress_is_reported,  # noqa: F401
    test_the_text_is_the_same_as_json_as_events_and_as_plain_text,  # noqa: F401
)
from tests.api.native.test_status import test_the_api_server_loads_no_inference_library  # noqa: F401
from tests.api.openai.test_chat_completions import (
    test_chat_logprobs,  # noqa: F401
    test_chat_with_and_without_streaming,  # noqa: F401
)
from tests.api.openai.test_choices import test_three_choices_differ_and_the_prompt_counts_once  # noqa: F401
from tests.api.openai.test_client_compatibility import test_an_error_raises_the_client_exception_type  # noqa: F401
from tests.api.openai.test_completions import (
    test_batched_and_token_id_prompts,  # noqa: F401
    test_echoed_logprobs_match_transformers_with_and_without_a_cache_hit,  # noqa: F401
)
from tests.api.test_validation import test_a_prompt_above_the_context_length_is_rejected_with_both_lengths  # noqa: F401
from tests.ipc.test_core_dumps import assert_core_dumps_disabled
from tests.servers import wait_until
from tests.serving.test_supervisor import has_exited, join_text, open_stream

FLAGS = ("--replicas", 2, "--batch", 2, "--queue", 2, "--tokens", 4096)
ENDLESS_REQUEST = {"prompt": "Go", "max_tokens": -1, "ignore_eos": True}
COMPLETION_TOKENS = 128  # long enough that the first request is still running when the fourth starts, even under load
STORY_REQUEST = {"prompt": "Once upon a time", "raw": True, "max_tokens": COMPLETION_TOKENS, "ignore_eos": True}
STORY_REQUESTS = [STORY_REQUEST | {"seed": seed} for seed in range(6)]


@dataclass
class RunningCluster:
    server: servers.ServerProcess
    node: subprocess.Popen  # the second node; the API server's driver runs the head node
    address: str
    env: dict


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def find_by_command_line(process, title):
    matches = []
    for child in list_descendants(process):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(child.cmdline()):
                matches.append(child)
    return matches


def find_replicas(process):
    return find_by_command_line(process, "ray::ServeReplica")


@contextlib.contextmanager
def start_joined_node(server, address, env):
    """Start a second node, and yield its process once it runs a replica."""
    command = [sys.executable, "-m", "tests.cluster.node", address]
    options = {"stdin": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, cwd=servers.ROOT, env=os.environ | env, **options) as node:
        try:
            server.wait_until(lambda: time.sleep(0.2) or server.get_load()["replicas"] == 2)
            assert len(find_replicas(node)) == len(find_replicas(server.process)) == 1
            yield node
        finally:
            node.kill()


@pytest.fixture(scope="module")
def cluster():
    # With one CPU on the head node, the second replica must wait for another node.
    env = {"RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    with servers.start_server(*FLAGS, env=env, wait=False) as server:
        address = server.wait_until(lambda: re.search(r"local Ray cluster at (\S+)\. ", server.read_log()))[1]
        with start_joined_node(server, address, env) as node:
            yield RunningCluster(server, node, address, env)


@pytest.fixture(scope="module")
def server(cluster):
    return cluster.server


@pytest.fixture(scope="module")
def expected_texts(server):
    """The completions of STORY_REQUESTS when no fault is injected."""
    return [join_text(stream) for stream in [open_stream(server, request) for request in STORY_REQUESTS]]


def test_every_socket_is_on_loopback_and_there_is_no_dashboard(cluster):
    processes = list_descendants(cluster.server.process) + list_descendants(cluster.node)
    sockets = [socket for process in processes if not has_exited(process) for socket in process.net_connections()]
    addresses = {
        endpoint.ip.removeprefix("::ffff:")
        for socket in sockets
        for endpoint in (socket.laddr, socket.raddr)
        if endpoint
    }
    assert len(sockets) > 20 and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert not find_by_command_line(cluster.server.process, "dashboard.py")  # the one process that reports usage
    assert "/ray/" not in " ".join(region.path for region in psutil.Process(cluster.server.process.pid).memory_maps())


def test_no_cluster_process_dumps_core(cluster):
    (replica,) = find_replicas(cluster.node)  # on a node that inherits nothing from the API server
    for process in [*list_descendants(cluster.server.process), replica, *list_descendants(replica)]:
        if not has_exited(process):
            assert_core_dumps_disabled(process)


def test_the_queue_limit_is_cluster_wide_and_disconnecting_frees_every_replica(server):
    assert server.get("/info").json()["limits"].items() >= {"batch": 4, "queue": 2, "kv_tokens": 8192}.items()
    connections = [server.send("POST", "/generate", ENDLESS_REQUEST | {"stream": True}) for _ in range(4)]
    responses = [connection.getresponse() for connection in connections]
    assert all(response.readline().startswith(b"data: ") for response in responses)  # two on each replica
    connections += [server.send("POST", "/generate", ENDLESS_REQUEST) for _ in range(2)]
    wait_until(lambda: server.get_load()["waiting"] == 2)
    rejected = server.post("/generate", ENDLESS_REQUEST)
    assert (rejected.status, rejected.json()["error"]["code"]) == (503, "server_busy")
    assert server.get_load()["running"] == 4 and server.get_load()["kv_used"]
    for item in responses + connections:
        item.close()
    wait_until(lambda: not (load := server.get_load())["running"] and not load["kv_used"], timeout=15)


def test_a_cached_prefix_is_routed_to_its_replica_even_if_another_is_less_loaded(server):
    def get_cached_tokens(prompt):
        return server.post("/generate", {"prompt": prompt, "raw": True, "max_tokens": 1}).json()["usage"][
            "cached_tokens"
        ]

    prompts = [[first, *range(1000, 1047)] for first in (500, 600)]
    assert [get_cached_tokens(prompt) for prompt in prompts] == [0, 0]
    for prompt in prompts:
        with contextlib.closing(
            server.stream("/generate", ENDLESS_REQUEST | {"prompt": prompt, "raw": True})
        ) as busy_stream:
            next(busy_stream)
            assert get_cached_tokens([*prompt, 700]) == len(prompt)
        wait_until(lambda: not server.get_load()["running"])


def test_a_second_api_server_shares_the_replicas_and_leaves_them_running(cluster, expected_texts):
    before = find_replicas(cluster.server.process) + find_replicas(cluster.node)
    with servers.start_server(
        *FLAGS, "--ray-address", cluster.address, env=cluster.env | {"RAY_AUTH_MODE": "token"}
    ) as other:
        streams = [
            open_stream(api_server, request)
            for api_server, request in zip([other, cluster.server] * 2, STORY_REQUESTS, strict=False)
        ]
        assert [join_text(stream) for stream in streams] == expected_texts[:4]
        other.process.terminate()
        assert other.process.wait(60) == 0
    assert cluster.server.post("/generate", STORY_REQUESTS[0]).json()["text"] == expected_texts[0]
    assert find_replicas(cluster.server.process) + find_replicas(cluster.node) == before
    assert cluster.server.get_load().items() >= {"replicas": 2, "restarts": 0}.items()


def generate_with_fault(server, inject_fault):
    """Return the completions of STORY_REQUESTS, calling `inject_fault` while four are streaming and two are queued."""
    streams = [open_stream(server, request) for request in STORY_REQUESTS[:4]]
    first_chunks = [join_text([next(stream)]) for stream in streams] + ["", ""]
    streams += [open_stream(server, request) for request in STORY_REQUESTS[4:]]
    inject_fault()
    events = [list(stream) for stream in streams]
    assert [item[-1].get("usage", {}).get("completion_tokens") for item in events] == [COMPLETION_TOKENS] * 6
    return [
        first_chunk + join_text(remaining_events)
        for first_chunk, remaining_events in zip(first_chunks, events, strict=True)
    ]


def test_killing_a_node_under_load_changes_no_completion(cluster, expected_texts):
    server, node_processes = cluster.server, [*list_descendants(cluster.node), cluster.node]

    def kill_node():
        assert server.get_load()["running"] == 4  # so two are on that node
        for process in node_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    assert generate_with_fault(server, kill_node) == expected_texts
    wait_until(lambda: server.get_load().items() >= {"replicas": 1, "restarts": 1}.items())
    assert server.get("/info").json()["limits"]["batch"] == 2


def test_a_new_node_takes_over_and_sigint_drains_requests_and_stops_every_process(cluster, expected_texts):
    server, processes = cluster.server, list_descendants(cluster.server.process)
    cluster.node.kill()
    wait_until(lambda: server.get_load()["replicas"] == 1)

    def send_sigint():  # like Ctrl-C in a terminal, but only for the server's processes
        for process in [server.process, *processes]:
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(process.pid) == os.getpgid(server.process.pid):
                    process.send_signal(signal.SIGINT)

    with start_joined_node(server, cluster.address, cluster.env):
        assert generate_with_fault(server, send_sigint) == expected_texts
    assert server.process.wait(60) == 0
    assert (
        f'File "{servers.ROOT / "server"}' not in server.read_log()
    )  # Ray may log a traceback of its own for the dead node
    wait_until(lambda: all(map(has_exited, processes)), timeout=30)
