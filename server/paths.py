"""Locates the cache directory, which holds converted models and compiled code."""

import os
from pathlib import Path


def get_cache_directory(name: str) -> Path:
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = Path(os.environ.get("TOKENWEIR_CACHE") or cache_home / "tokenweir") / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
