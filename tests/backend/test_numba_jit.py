"""The cache of compiled code. Each case runs in a new process, on a copy of the package with a few small modules."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from server.backend import numba_jit
from tests.servers import ROOT

JIT_IMPORT = f"from ..{numba_jit.__name__.removeprefix('server.')} import jit"
RUN_FUNCTION = (
    "from server.example.outer import add_offset as f; print(f(1), sum(f.stats.cache_hits.values()), flush=True)"
)
MONTH_SECONDS = 30 * 24 * 3600


class Checkout:
    def __init__(self, directory, cache):
        self.directory, self.cache = directory, cache
        self.package = directory / "server"
        shutil.copytree(ROOT / "server", self.package, ignore=shutil.ignore_patterns("__pycache__"))
        (self.package / "example").mkdir()
        source = f"{JIT_IMPORT}\nfrom ..offsets import OFFSET\n@jit\ndef add_offset(x): return x + OFFSET\n"
        (self.package / "example/outer.py").write_text(source)
        self.set_offset(10)

    def set_offset(self, offset):
        (self.package / "offsets.py").write_text(f"OFFSET = {offset}\n")

    def start(self, code):
        environment = os.environ | {"TOKENWEIR_CACHE": str(self.cache), "PYTHONDONTWRITEBYTECODE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", code], cwd=self.directory, env=environment, **pipes)

    def run(self, code=RUN_FUNCTION):
        """Returns the printed words: by default the function's result, and its count of cache hits."""
        with self.start(code) as process:
            output = process.communicate()[0]
        assert process.returncode == 0
        return output.split()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout", tmp_path / "cache")


def set_last_use(directory, seconds_ago):
    for path in (*directory.rglob("*"), directory):
        os.utime(path, (time.time() - seconds_ago,) * 2)


def test_a_damaged_file_is_rebuilt(checkout):
    assert checkout.run() == ["11", "0"]
    for damage in (lambda _: b"", lambda data: data[:2000] + bytes(byte ^ 1 for byte in data[2000:2008]) + data[2008:]):
        for path in checkout.cache.rglob("*.nb[ic]"):
            path.write_bytes(damage(path.read_bytes()))
        assert checkout.run() == ["11", "0"]
    assert checkout.run() == ["11", "1"]


def test_a_change_in_an_imported_file_is_compiled_wherever_that_file_is(checkout):
    assert checkout.run() == ["11", "0"]
    checkout.set_offset(20)
    assert checkout.run() == ["21", "0"]


def test_only_directories_that_are_neither_locked_nor_recently_used_are_deleted(checkout):
    with checkout.start(f"{RUN_FUNCTION}; input()") as running:
        assert running.stdout.readline().split() == ["11", "0"]
        root = checkout.cache / "compiled"
        (locked,) = root.iterdir()
        for name in ("outdated", "recent", "read-recently"):
            (root / name).mkdir()
            (root / name / "function.nbc").touch()
        for directory in (locked, root / "outdated", root / "read-recently"):
            set_last_use(directory, MONTH_SECONDS)
        os.utime(root / "read-recently/function.nbc", (time.time(), time.time() - MONTH_SECONDS))
        checkout.set_offset(20)
        checkout.run()
        running.communicate("\n")
    names = {path.name for path in root.iterdir()}
    assert names >= {locked.name, "recent", "read-recently"} and "outdated" not in names


def test_the_kernels_are_found_after_a_move_that_updates_their_imports_and_a_missed_import_raises(checkout):
    from server.engine import model_loader

    (checkout.package / "kernels").rename(checkout.package / "cpu")
    module = checkout.directory / os.path.relpath(model_loader.__file__, ROOT)
    source = module.read_text()
    code = f"""
from {model_loader.__name__} import EngineConfig, _find_fallback_reason
try: print(repr(_find_fallback_reason(EngineConfig([]))))
except ImportError: print("raised")"""
    module.write_text(re.sub(r"from (\.+)kernels", r"from \1cpu", source))
    assert checkout.run(code) == ["''"]
    module.write_text(re.sub(r"from \.+kernels", "from .kernels", source))
    assert checkout.run(code) == ["raised"]
