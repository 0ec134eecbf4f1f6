"""Resolution of hub ids, with the real client against a mock hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from server.errors import StartupError
from server.models.resolver import resolve_model
from tests.models.checkpoints import BERT, LLAMA, write_checkpoint
from tests.models.loaded import compute_logits, read_metadata
from tests.models.tiny import write_tiny_model


class Handler(BaseHTTPRequestHandler):
    """Serves the directory `server.root` as the repository org/repo."""

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        files = {str(file.relative_to(hub.root)): file.read_bytes() for file in hub.root.rglob("*.*")}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        if self.path.startswith("/api/models/org/repo/revision/main"):
            listing = {"id": "org/repo", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.write_response(200, {}, json.dumps(listing).encode())
        elif self.path.startswith("/api/models/org/repo/"):
            self.write_response(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (match := re.fullmatch(f"/org/repo/resolve/{commit}/(.+)", self.path)):
            self.write_response(401, {"X-Error-Code": "RepoNotFound"})
        elif hub.gated:  # like the real hub, it lists a gated repository's files but rejects downloads
            self.write_response(401, {"X-Error-Code": "GatedRepo"})
        else:
            body = files[match[1]]
            self.write_response(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET

    def write_response(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.gated = tmp_path / "repo", [], False
        server.root.mkdir()
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def list_downloads(hub):
    return [Path(path).name for method, path in hub.requests if method == "GET" and "/resolve/" in path]


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def test_only_the_selected_gguf_is_downloaded_and_later_starts_send_no_request(hub):
    (hub.root / "big").mkdir()
    write_tiny_model(hub.root / "big/m-Q4_0.gguf", dtype="q4_0", tensors_per_shard=11)
    write_tiny_model(hub.root / "m-Q8_0.gguf", dtype="q8_0")
    (hub.root / "tokenizer.json").write_text("{}")

    split = resolve_model("org/repo:q4_0")
    assert list_downloads(hub) == ["m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf"]
    assert (split.name, split.config_directory, len(split.shards)) == ("org/repo", None, 2)
    assert compute_logits(split.shards[0], [1, 2]).any()

    (hub.root / "README.md").write_text("A newer commit must not hide what is cached of the older one.")
    default = resolve_model("org/repo")
    assert Path(default.shards[0]).name == "m-Q8_0.gguf"

    hub.requests.clear()
    assert resolve_model("org/repo", "Q4_0") == split
    assert resolve_model("https://huggingface.co/org/repo/blob/main/m-Q8_0.gguf") == default
    assert not hub.requests


def test_a_projector_is_downloaded_with_its_model_unless_mmproj_is_none(hub):
    for name in ("m-Q8_0.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"):
        write_tiny_model(hub.root / name, seed=len(name))
    assert resolve_model("org/repo", mmproj="none").projector_path is None and list_downloads(hub) == ["m-Q8_0.gguf"]
    model = resolve_model("org/repo")
    assert list_downloads(hub)[1:] == [Path(model.projector_path).name] == ["mmproj-m-Q8_0.gguf"]
    go_offline(hub)
    assert resolve_model("org/repo") == model


def test_a_safetensors_repository_converts_to_any_type_without_the_network(hub, capfd):
    write_checkpoint(hub.root, files={"pytorch_model.bin": "not needed", "chat_template.jinja": "mine"})
    model = resolve_model("org/repo")
    assert sorted(list_downloads(hub)) == ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]
    assert Path(model.config_directory, "tokenizer.json").exists()
    assert re.search("model.safetensors: 100%.*Converting to Q8_0: 100%", capfd.readouterr().err, re.DOTALL)
    hub.requests.clear()
    assert resolve_model("org/repo") == model
    keys = read_metadata(resolve_model("org/repo:F16").shards[0])
    assert (keys["general.file_type"], keys["tokenizer.chat_template"]) == ("1", "mine")
    assert not hub.requests


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", ["300", "1500000000"])
def test_downloads_work_with_any_timeout(hub, monkeypatch, variable, seconds):
    monkeypatch.setenv(variable, seconds)
    path = write_tiny_model(hub.root / "m.gguf")
    assert Path(resolve_model("org/repo").shards[0]).read_bytes() == path.read_bytes()


def test_a_cached_snapshot_gains_max_seq_length_and_starts_offline_without_it(hub, capfd):
    write_checkpoint(hub.root, BERT, files={"sentence_bert_config.json": {"max_seq_length": 24}})
    model = resolve_model("org/repo")
    assert model.max_embedding_tokens == 24
    config = Path(model.config_directory, "sentence_bert_config.json")
    config.unlink()
    assert resolve_model("org/repo") == model
    go_offline(hub)
    assert resolve_model("org/repo") == model
    config.unlink()
    assert resolve_model("org/repo").shards == model.shards
    assert "sentence_bert_config.json" in capfd.readouterr().err


def test_a_type_in_the_name_overrides_the_unquantized_default(hub):
    write_checkpoint(hub.root)
    for spec, file_type in [("org/repo", "0"), ("org/repo:Q8_0", "7")]:
        assert read_metadata(resolve_model(spec, "unquantized").shards[0])["general.file_type"] == file_type


def test_deleting_the_snapshot_records_downloads_the_newest_revision(hub, cache):
    write_tiny_model(hub.root / "m.gguf")
    old = resolve_model("org/repo")
    write_tiny_model(hub.root / "m.gguf", seed=1)
    assert resolve_model("org/repo") == old
    shutil.rmtree(cache.parent / "hub/org/repo")
    assert Path(resolve_model("org/repo").shards[0]).read_bytes() == (hub.root / "m.gguf").read_bytes()


def test_a_truncated_download_says_what_to_delete(hub):
    write_tiny_model(hub.root / "m.gguf")
    (path,) = resolve_model("org/repo").shards
    os.truncate(path, 20000)
    with pytest.raises(StartupError, match="is truncated") as caught:
        resolve_model("org/repo")
    os.unlink(re.search(r"Delete (\S+)", str(caught.value))[1])
    assert compute_logits(resolve_model("org/repo").shards[0], [1, 2]).any()


def test_a_snapshot_cached_by_another_program_starts_offline(hub, tmp_path):
    stored, commit = tmp_path / "huggingface/hub/models--org--repo", "a" * 40
    (stored / "snapshots" / commit).mkdir(parents=True)
    path = write_tiny_model(stored / "snapshots" / commit / "m.gguf")
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text(commit)
    go_offline(hub)
    assert resolve_model("org/repo").shards == [str(path)]


def test_an_unknown_architecture_is_rejected_before_its_weights_are_downloaded(hub):
    write_checkpoint(hub.root, LLAMA | {"architectures": ["FalconForCausalLM"]})
    with pytest.raises(StartupError, match="FalconForCausalLM"):
        resolve_model("org/repo")
    assert list_downloads(hub) == ["config.json"]


@pytest.mark.parametrize(
    ("spec", "prepare", "message"),
    [
        ("org/absent", None, "Cannot get org/absent: there is no such directory, and no such repository"),
        ("org/repo@v9", None, "no revision v9"),
        ("org/repo:Q2_K", None, "no GGUF file for Q2_K. Name one of: m.gguf"),
        ("org/repo", lambda hub: setattr(hub, "gated", True), "is gated.*HF_TOKEN"),
        ("org/repo", go_offline, "not on this disk, and the hub cannot be reached"),
    ],
)
def test_each_failure_is_one_line(hub, capfd, spec, prepare, message):
    write_tiny_model(hub.root / "m.gguf")
    if prepare:
        prepare(hub)
    with pytest.raises(StartupError, match=message) as caught:
        resolve_model(spec)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
