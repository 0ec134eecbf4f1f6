"""Model files that are replaced, overwritten, truncated or deleted while the server runs."""

import contextlib
import os
import shutil

import psutil
import pytest
from gguf import TokenType

from server.ipc.model_files import ModelFiles
from server.models.snapshot import FileSnapshot
from tests import servers
from tests.models.checkpoints import write_checkpoint
from tests.models.tiny import write_tiny_model
from tests.servers import wait_until
from tests.serving.test_supervisor import open_stream

FLAGS = ("--kernels", "stock", "--low", "--batch", 1, "--tokens", 65536)
SHORT_REQUEST = {"prompt": "<new>", "raw": True, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
ENDLESS_REQUEST = SHORT_REQUEST | {"max_tokens": -1}


@pytest.fixture(scope="module")
def model_versions(tmp_path_factory):
    """Two models of one shape. Only the second has the token <new>, and it is the one with id 383."""
    directory = tmp_path_factory.mktemp("versions")
    first = write_tiny_model(directory / "first.gguf", context_length=65536)
    return first, write_tiny_model(
        directory / "second.gguf", context_length=65536, seed=1, added_tokens={"<new>": TokenType.USER_DEFINED}
    )


@pytest.fixture(scope="module")
def served_path(tmp_path_factory, model_versions):
    directory = tmp_path_factory.mktemp("served") / "models"
    directory.mkdir()
    return shutil.copy(model_versions[0], directory / "model.gguf")


@pytest.fixture(scope="module")
def server(served_path):
    """Its model's relative path has the form of a hub id. Each test leaves it healthy, on the first version."""
    options = {"program": [str(servers.ROOT / "run.py")], "cwd": served_path.parent.parent}
    with servers.start_server(*FLAGS, model="models/model.gguf", env={"HF_HUB_OFFLINE": "1"}, **options) as server:
        yield server


def get_outputs(server):
    """Return results from the tokenizer worker, the API server's vocabulary and the engine, or None on a 503."""
    requests = {"/tokenize": {"text": "<new>"}, "/detokenize": {"ids": [383]}, "/generate": SHORT_REQUEST}
    responses = [server.post(path, body) for path, body in requests.items()]
    assert {response.status for response in responses} <= {200, 503}
    if all(response.status == 200 for response in responses):
        return [response.json()[key] for response, key in zip(responses, ["ids", "text", "text"], strict=True)]
    return None


@pytest.fixture(scope="module")
def expected_outputs(server, model_versions):
    with servers.start_server(*FLAGS, model=model_versions[1]) as second_server:
        outputs = [get_outputs(server), get_outputs(second_server)]
    assert all(first != second for first, second in zip(*outputs, strict=True))
    return outputs


def replace_by_rename(source, target):
    os.replace(shutil.copy(source, target.with_suffix(".partial")), target)


def overwrite_contents(source, target):
    with target.open("r+b") as file:
        file.write(source.read_bytes())
        file.truncate()


def kill_if_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # the reload may have ended it first
        process.kill()


def start_running_and_queued_streams(server):
    streams = [open_stream(server, ENDLESS_REQUEST) for _ in range(2)]
    assert "text" in next(streams[0])
    return streams


def get_final_error_codes(streams):
    return [list(stream)[-1]["error"]["code"] for stream in streams]


@pytest.mark.parametrize(
    ("replace_file", "killed_process"), [(replace_by_rename, "engine"), (overwrite_contents, "tokenizer")]
)
def test_a_replaced_model_is_reloaded_in_every_process(
    server, served_path, model_versions, expected_outputs, replace_file, killed_process
):
    (child,) = server.find_children(killed_process)
    replace_file(model_versions[1], served_path)
    kill_if_running(child)
    assert wait_until(lambda: get_outputs(server)) == expected_outputs[1]

    streams = start_running_and_queued_streams(server)
    replace_file(model_versions[0], served_path)
    assert get_final_error_codes(streams) == ["engine_failed"] * 2
    assert wait_until(lambda: get_outputs(server)) == expected_outputs[0]
    assert len(server.find_children()) == 2 and server.get_load().items() >= {"running": 0, "waiting": 0}.items()


@pytest.mark.parametrize("fault", ["truncate", "delete"])
def test_an_unusable_model_file_is_a_503_everywhere_until_it_is_restored(
    server, served_path, model_versions, expected_outputs, fault
):
    streams, (worker,) = start_running_and_queued_streams(server), server.find_children("tokenizer")
    unstreamed = server.send("POST", "/generate", ENDLESS_REQUEST)
    wait_until(lambda: server.get_load()["waiting"] == 2)
    if fault == "truncate":
        os.truncate(served_path, 4096)
    else:
        served_path.unlink()
        kill_if_running(worker)
    assert server.post("/tokenize", {"text": "a"}).status == server.get("/health").status == 503
    assert unstreamed.getresponse().status == 503
    assert get_final_error_codes(streams) == ["engine_failed"] * 2
    wait_until(lambda: server.get("/health").json()["status"] == "failed")
    response = server.post("/generate", SHORT_REQUEST)
    assert (response.status, response.json()["error"]["code"]) == (503, "engine_failed")
    assert str(served_path.parent).encode() not in response.body
    assert fault == "truncate" or f"no file or directory '{served_path}'" in server.read_log()  # no download was tried

    replace_by_rename(model_versions[0], served_path)
    wait_until(lambda: server.get("/health").status == 200)
    assert get_outputs(server) == expected_outputs[0] and "Traceback" not in server.read_log()


def test_a_new_template_in_the_model_directory_reaches_the_worker_and_info_together(tmp_path):
    write_checkpoint(tmp_path / "model")
    chat = {"messages": [{"role": "user", "content": "abc"}]}
    with servers.start_server(*FLAGS[:3], model=tmp_path / "model", env={"TOKENWEIR_CACHE": str(tmp_path)}) as server:
        assert not server.get("/info").json()["model"]["chat_template"]
        (worker,) = server.find_children("tokenizer")
        (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
        kill_if_running(worker)
        wait_until(lambda: server.post("/tokenize", chat).status == 200)
        assert server.get("/info").json()["model"]["chat_template"]


GGUF_NAMES = ["shard-1.gguf", "shard-2.gguf", "projector.gguf", "embedding.gguf"]
SOURCE_NAMES = ["tokenizer.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]


@pytest.mark.parametrize(
    "name", [*GGUF_NAMES, *SOURCE_NAMES, "chat_template.json", "additional_chat_templates/a.jinja"]
)
def test_a_snapshot_detects_a_write_to_any_model_file_and_to_no_other(tmp_path, name):
    (tmp_path / "additional_chat_templates").mkdir()
    for existing_name in GGUF_NAMES + SOURCE_NAMES:
        (tmp_path / existing_name).write_text("old")
    *shards, projector, embedding = (str(tmp_path / gguf_name) for gguf_name in GGUF_NAMES)
    files = FileSnapshot(ModelFiles("chat", shards, str(tmp_path), projector), ModelFiles("embedding", [embedding]))
    (tmp_path / "samples.json").write_text("unrelated")
    assert not files.has_changed()
    (tmp_path / name).write_text("newer")
    assert files.have_weights_changed() == (name in GGUF_NAMES) and files.has_changed()


def test_a_snapshot_detects_a_copy_that_preserves_size_and_mtime(tmp_path):
    (path := tmp_path / "model.gguf").write_text("old")
    files, stat = FileSnapshot(ModelFiles("chat", [str(path)])), path.stat()
    wait_until(lambda: path.write_text("new") and path.stat().st_ctime_ns != stat.st_ctime_ns)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert files.have_weights_changed()


def test_downloading_the_weights_does_not_invalidate_a_tokenizer_only_model(tmp_path):
    files = FileSnapshot(ModelFiles("tokenizer", [], str(tmp_path)))
    (tmp_path / "model.safetensors").write_text("weights")
    assert not files.has_changed()
