"""Resolution of local models, and the cache of converted files."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import gguf
import psutil
import pytest

from server.errors import StartupError
from server.ipc.model_files import ModelFiles
from server.models import gguf_header
from server.models.resolver import resolve_model
from tests.models.checkpoints import BERT, LLAMA, make_weights, write_checkpoint, write_safetensors
from tests.models.loaded import compute_logits, read_metadata
from tests.models.tiny import write_tiny_model

ROOT = Path(__file__).parents[2]
RESOLVE_SCRIPT = (
    "import sys; from server.models.resolver import resolve_model; print(resolve_model(*sys.argv[1:]).shards[0])"
)

pytestmark = pytest.mark.usefixtures("cache")


def resolve_in_subprocess(*arguments, code=RESOLVE_SCRIPT, cwd=ROOT):
    return subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=cwd, text=True).strip()


def get_startup_error(spec, dtype=None):
    with pytest.raises(StartupError) as caught:
        resolve_model(str(spec), dtype)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("spec", ["~/my models/m.gguf", "my models/m.gguf", "my models/", " ~/my models\n"])
def test_a_gguf_file_never_takes_the_tokenizer_beside_it(tmp_path, monkeypatch, spec):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my models").mkdir()
    path = write_tiny_model(tmp_path / "my models/m.gguf")
    (tmp_path / "my models/tokenizer.json").write_text("{}")
    assert resolve_model(spec) == ModelFiles("m.gguf", [str(path)], None)


def test_any_shard_resolves_to_all_shards(tmp_path):
    write_tiny_model(tmp_path / "m.gguf", tensors_per_shard=8)
    shards = sorted(map(str, tmp_path.glob("*.gguf")))
    assert len(shards) == 3
    for spec in [*shards, str(tmp_path)]:
        assert resolve_model(spec) == ModelFiles("m.gguf", shards)
    os.unlink(shards[2])
    assert "m-00003-of-00003.gguf is missing" in get_startup_error(shards[0])


@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
def test_a_gguf_file_truncated_at_any_offset_is_rejected(tmp_path, dtype):
    path = write_tiny_model(tmp_path / "m.gguf", dtype=dtype)
    size = path.stat().st_size
    for length in [size - 33, size // 2, *range(12000, 3, -97), 4]:
        os.truncate(path, length)
        assert "is truncated" in get_startup_error(path)


def test_block_sizes_are_those_of_the_gguf_package():
    assert gguf_header.GGML_BLOCK_SIZES.items() <= gguf.GGML_QUANT_SIZES.items()


def test_invalid_specs_and_files_report_their_cause(tmp_path):
    assert "no file or directory" in get_startup_error(tmp_path / "absent.gguf")
    assert "holds neither" in get_startup_error(tmp_path)
    assert "Choose from: f32" in get_startup_error(tmp_path, "int4")
    assert "disagree" in get_startup_error("org/repo:Q4_0", "f16")
    for content, message in [("", "not a GGUF"), ("<html>", "not a GGUF"), ("version https://git-lfs", "git lfs pull")]:
        (tmp_path / "m.gguf").write_text(content)
        assert message in get_startup_error(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is truncated"),
        ("config.json", lambda data: data[:-1], "config.json is not valid JSON"),
        ("config.json", lambda data: data.replace(b"hidden_size", b"width"), "lack 'hidden_size'"),
    ],
)
def test_a_corrupt_checkpoint_is_rejected_and_leaves_no_output(tmp_path, cache, name, corrupt, message):
    file = write_checkpoint(tmp_path / "model") / name
    file.write_bytes(corrupt(file.read_bytes()))
    assert message in get_startup_error(file.parent)
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


def test_a_cached_conversion_needs_no_worker_or_slow_imports(tmp_path):
    directory = write_checkpoint(tmp_path / "my model")
    model = resolve_model(str(directory), "Q4_0")
    assert (model.name, model.config_directory) == ("my model", str(directory))
    assert int(read_metadata(model.shards[0])["general.file_type"]) == gguf.LlamaFileType.MOSTLY_Q4_0
    code = f"import subprocess; del subprocess.Popen; {RESOLVE_SCRIPT}; print(*sys.modules)"
    path, modules = resolve_in_subprocess(directory / "model.safetensors", "q4_0", code=code).splitlines()
    assert [path] == model.shards
    assert not {"numpy", "gguf", "huggingface_hub", "llama_cpp", "tqdm"} & set(modules.split())


def test_changed_weights_are_converted_again_even_with_the_same_size_and_mtime(tmp_path, cache):
    directory = write_checkpoint(tmp_path / "model")
    before = compute_logits(resolve_in_subprocess(directory), [1, 2])
    stat, tensors = (directory / "model.safetensors").stat(), make_weights(LLAMA)
    write_safetensors(directory / "model.safetensors", tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    os.utime(directory / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (path,) = resolve_model(str(directory)).shards
    assert compute_logits(path, [1, 2]) == pytest.approx(-before, abs=0.01)
    assert list(cache.glob("*.gguf")) == [Path(path)]


def test_a_new_file_converts_again_but_a_running_server_keeps_its_model(tmp_path):
    directory = write_checkpoint(tmp_path / "model")
    (in_use,) = resolve_model(str(directory)).shards
    (directory / "chat_template.jinja").write_text("new")
    assert read_metadata(resolve_in_subprocess(directory))["tokenizer.chat_template"] == "new"
    assert "tokenizer.chat_template" not in read_metadata(in_use)


def test_only_a_new_converter_version_converts_again(tmp_path):
    directory = write_checkpoint(tmp_path / "model")
    shutil.copytree(ROOT / "server", tmp_path / "server")
    first = resolve_in_subprocess(directory, cwd=tmp_path)
    with (tmp_path / "server/models/convert/rope.py").open("a") as file:
        file.write("# changed\n")
    assert resolve_in_subprocess(directory, cwd=tmp_path) == first
    with (tmp_path / "server/models/model_cache.py").open("a") as file:
        file.write("CONVERTER_VERSION += '-next'\n")
    assert resolve_in_subprocess(directory, cwd=tmp_path) != first


def test_a_truncated_conversion_is_rebuilt(tmp_path):
    directory = str(write_checkpoint(tmp_path / "model"))
    path = Path(resolve_model(directory).shards[0])
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-1000])
    assert Path(resolve_model(directory).shards[0]).read_bytes() == original_bytes


def test_concurrent_starts_rebuild_a_truncated_conversion_once(tmp_path, monkeypatch, capfd):
    directory = str(write_checkpoint(tmp_path / "model"))
    path = Path(resolve_in_subprocess(directory))
    expected = path.read_bytes()
    os.truncate(path, len(expected) - 1000)
    barrier, check_size = threading.Barrier(2, timeout=60), gguf_header.check_size

    def check_size_in_lockstep(*arguments):
        """Both starts see the truncated file before either acts on it."""
        try:
            check_size(*arguments)
        finally:
            barrier.wait()

    monkeypatch.setattr(gguf_header, "check_size", check_size_in_lockstep)
    capfd.readouterr()
    with ThreadPoolExecutor() as pool:
        assert [model.shards for model in pool.map(resolve_model, [directory] * 2)] == [[str(path)]] * 2
    assert path.read_bytes() == expected
    assert capfd.readouterr().err.count("Converting to Q8_0:   0%") == 1


def test_max_seq_length_is_read_at_each_start_and_does_not_convert_again(tmp_path):
    directory = write_checkpoint(tmp_path / "model", BERT, files={"modules.json": []})
    model = resolve_model(str(directory))
    assert model.max_embedding_tokens is None
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": 24}')
    limited = resolve_model(str(directory))
    assert (limited.shards, limited.max_embedding_tokens) == (model.shards, 24)
    (directory / "sentence_bert_config.json").write_text('{"max_seq_length": null}')
    for length, expected in [(48, 48), (10**30, None)]:
        (directory / "tokenizer_config.json").write_text(f'{{"model_max_length": {length}}}')
        assert resolve_model(str(directory)).max_embedding_tokens == expected


def test_concurrent_starts_share_one_conversion(tmp_path, cache, capfd):
    directory = write_checkpoint(tmp_path / "model")
    with ThreadPoolExecutor() as pool:
        (path,) = set(pool.map(resolve_in_subprocess, [directory] * 3))
    assert capfd.readouterr().err.count("Converting to Q8_0:   0%") == 1
    assert compute_logits(path, [1, 2]).any()
    assert sorted(file.suffix for file in cache.iterdir()) == [".gguf", ".lock"]


@contextmanager
def start_blocked_conversion(directory, cache, dtype):
    """Yield a resolver process and its converter worker, which blocks mid-conversion on a full stderr pipe."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    with subprocess.Popen([sys.executable, "-c", RESOLVE_SCRIPT, directory, dtype], cwd=ROOT, stderr=writer) as parent:
        try:
            wait_until(lambda: any(file.stat().st_size for file in cache.glob("*")))
            yield parent, psutil.Process(parent.pid).children()[0]
        finally:
            parent.kill()
            os.close(reader)
            os.close(writer)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_the_worker_cleans_up_and_exits_when_its_parent_is_killed(tmp_path, cache, dtype):
    with start_blocked_conversion(write_checkpoint(tmp_path / "model"), cache, dtype) as (parent, child):
        parent.kill()
        wait_until(lambda: has_exited(child))
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


def test_a_killed_conversion_is_never_served(tmp_path, cache):
    directory = write_checkpoint(tmp_path / "model")
    with start_blocked_conversion(directory, cache, "q8_0") as (_, child):
        child.send_signal(signal.SIGKILL)
        wait_until(lambda: has_exited(child))
    assert not list(cache.glob("*.gguf"))
    assert compute_logits(resolve_model(str(directory), "q8_0").shards[0], [1, 2]).any()
    assert sorted(file.suffix for file in cache.iterdir()) == [".gguf", ".lock"]
