"""Detects a change to the files of a loaded model.

Processes open these files at different times, and the engine maps the weights, so a write reaches it at once. A write
updates a file's timestamps before its data. A result is therefore valid if the files are unchanged after it was
computed, and that is when callers check.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ..ipc.model_files import ModelFiles
from .model_selection import CONFIG_PATTERNS, WEIGHT_PATTERNS

POLL_INTERVAL = 0.5  # seconds
# CONFIG_PATTERNS has these only as glob patterns, which match no file that is created later.
TEMPLATE_NAMES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates"]
FILES_CHANGED = "The model's files changed on disk while the model was in use."

FileState = tuple[int, int, int] | None  # size, mtime and ctime; None for a missing file


def read_file_state(path: str) -> FileState:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns  # only ctime shows a copy that preserves size and mtime


def list_gguf_paths(models: Iterable[ModelFiles | None]) -> list[str]:
    return [path for model in models if model for path in (*model.shards, model.projector_path) if path]


def list_source_paths(model: ModelFiles) -> list[str]:
    """List a Hugging Face directory's model files, and the optional ones whose creation would change the tokenizer."""
    if not model.config_directory:
        return []
    directory = Path(model.config_directory)
    patterns = (
        [*CONFIG_PATTERNS, *WEIGHT_PATTERNS] if model.shards else CONFIG_PATTERNS
    )  # with no shards, only the tokenizer
    existing = [path for pattern in patterns for path in directory.glob(pattern)]
    names = [pattern for pattern in patterns if "*" not in pattern] + TEMPLATE_NAMES
    return [str(path) for path in existing + [directory / name for name in names]]


def hash_gguf_files(*models: ModelFiles | None) -> str:
    """Hash the full contents, which identify the models across machines where timestamps do not."""
    digest = hashlib.sha256()
    for path in list_gguf_paths(models):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


class FileSnapshot:
    """The state of the models' files at construction. Once a change is detected, `changed` stays set."""

    def __init__(self, *models: ModelFiles | None, extra_paths: Iterable[str] = ()) -> None:
        self.changed = asyncio.Event()
        self._gguf_paths = list_gguf_paths(models)
        source_paths = [path for model in models if model for path in list_source_paths(model)]
        self._states = {path: read_file_state(path) for path in (*self._gguf_paths, *source_paths, *extra_paths)}

    def has_changed(self) -> bool:
        return self._compare_states(self._states)

    def have_weights_changed(self) -> bool:
        """Check only the files that the engine reads, which is cheap enough for every step."""
        return self._compare_states(self._gguf_paths)

    def has_source_newer_than(self, time_ns: int) -> bool:
        return any(state and state[2] > time_ns for path, state in self._states.items() if path not in self._gguf_paths)

    def list_missing_paths(self) -> list[str]:
        return [path for path in self._states if read_file_state(path) is None]

    async def wait_for_change(self) -> None:
        while not self.has_changed():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.changed.wait(), POLL_INTERVAL)

    async def wait_until_stable(self) -> None:
        """Return once no file has changed for POLL_INTERVAL, so that a copy in progress is not loaded."""
        previous = None
        while (states := [read_file_state(path) for path in self._states]) != previous:
            previous = states
            await asyncio.sleep(POLL_INTERVAL)

    def _compare_states(self, paths: Iterable[str]) -> bool:
        if any(read_file_state(path) != self._states[path] for path in paths):
            self.changed.set()
        return self.changed.is_set()
