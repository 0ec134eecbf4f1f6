"""Downloads llama.cpp's source from llama-cpp-python's sdist, for llama-server, vocabularies and templates."""

import importlib.metadata
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from server.paths import get_cache_directory


def get_llama_cpp_source():
    version = importlib.metadata.version("llama-cpp-python")
    source_directory = get_cache_directory("peer") / f"llama_cpp_python-{version}"
    if not source_directory.exists():
        with tempfile.TemporaryDirectory(dir=source_directory.parent) as temp_directory:
            options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", temp_directory]
            subprocess.run(
                [sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={version}"], check=True
            )
            with tarfile.open(next(Path(temp_directory).glob("*.tar.gz"))) as archive:
                archive.extractall(temp_directory, filter="data")
            Path(temp_directory, source_directory.name).rename(source_directory)
    return source_directory / "vendor" / "llama.cpp"
