"""Replicas outlive an API server, so the next one must not use those with other code or other weights."""

import re
import secrets
import shutil
import subprocess
import sys

from server.cluster.compatibility import PACKAGE_DIRECTORY, hash_source_code
from tests import servers
from tests.models.tiny import write_tiny_model

FLAGS = ("--kernels", "stock", "--low", "--tokens", 1024)
REQUEST = {"prompt": "Go", "raw": True, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
# Runs in a subprocess, which keeps Ray out of the test process.
START_REPLICAS = """
import asyncio, sys, msgspec
from server.cluster import replica
from server.ipc.engine_messages import EngineConfig

replica.bind_grpc_to_node_address = lambda: None
config = msgspec.msgpack.encode(replica.ReplicaConfig(sys.argv[1], None, None, EngineConfig(), 1, model_digest="other"))
for code_digest in ("other", replica.CODE_DIGEST):
    try:
        asyncio.run(object.__new__(replica.Replica).__init__(code_digest, config))
    except replica.StartupError as error:
        print(error)
"""


def test_the_code_digest_covers_message_fields_but_not_the_install_path(tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    assert hash_source_code(tmp_path / "copy") == hash_source_code()
    messages = tmp_path / "copy" / "ipc" / "engine_messages.py"
    messages.write_text(messages.read_text().replace("class CancelRequest(", "class AbortRequest("))
    assert hash_source_code(tmp_path / "copy") != hash_source_code()


def test_a_replica_does_not_start_on_other_code_or_weights(tmp_path):
    command = [sys.executable, "-c", START_REPLICAS, write_tiny_model(tmp_path / "tiny.gguf")]
    code_error, weights_error = subprocess.check_output(command, cwd=servers.ROOT, text=True, timeout=120).splitlines()
    assert "tokenweir differs" in code_error and "files for tiny" in weights_error


def test_an_api_server_with_other_weights_uses_none_of_the_running_replicas(tmp_path):
    link = tmp_path / "current"
    for seed in range(2):
        (tmp_path / str(seed)).mkdir()
        write_tiny_model(tmp_path / str(seed) / "tiny.gguf", seed=seed)
    link.symlink_to("0")
    env, flags = {"RAY_AUTH_TOKEN": secrets.token_hex()}, (*FLAGS, "--replicas", 1)
    with servers.start_server(*flags, model=link, env=env) as first:
        old_text = first.post("/generate", REQUEST).json()["text"]
        address = re.search(r"local Ray cluster at (\S+)\. ", first.read_log())[1]
        link.unlink()
        link.symlink_to("1")  # the first API server and its replica keep the directory that they resolved
        with servers.start_server(*FLAGS, model=link) as reference:
            new_text = reference.post("/generate", REQUEST).json()["text"]
        env |= {"RAY_AUTH_MODE": "token"}
        with servers.start_server(*flags, "--ray-address", address, model=link, env=env) as second:
            assert second.post("/generate", REQUEST).json()["text"] == new_text != old_text
            first.wait_until(lambda: first.get("/health").status == 503)
            assert first.get_load()["replicas"] == 0
