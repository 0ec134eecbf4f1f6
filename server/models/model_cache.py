"""The cache of hub snapshot records and converted GGUF files. A converted file is published by an atomic rename."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from ..errors import StartupError
from ..ipc.converter_messages import ConvertRequest, Repository, Snapshot
from ..paths import get_cache_directory
from .gguf_header import check_gguf
from .model_selection import list_required_files

# Change this only when the converter's output changes: every user's models are then converted again.
CONVERTER_VERSION = "1b087a17fdc2"


def find_snapshot(repository: Repository, dtype: str | None, weights: bool = True) -> Snapshot | None:
    """Return the newest recorded snapshot of `repository` that has all required files on disk, or None."""
    for record_path in sorted(_get_records_directory(repository).glob("*.json"), key=os.path.getmtime, reverse=True):
        with suppress(StartupError, msgspec.DecodeError):
            snapshot = msgspec.json.decode(record_path.read_bytes(), type=Snapshot)
            files = list_required_files(repository.id, snapshot.files, repository, dtype, weights)
            if all(Path(snapshot.directory, file).exists() for file in files):
                return snapshot
    return None


def record_snapshot(repository: Repository, snapshot: Snapshot) -> None:
    """Store the snapshot's directory and file list, so that later starts need no network."""
    directory = _get_records_directory(repository)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{Path(snapshot.directory).name}.json").write_bytes(msgspec.json.encode(snapshot))


def _get_records_directory(repository: Repository) -> Path:
    return get_cache_directory("hub") / repository.id / quote(f"@{repository.revision}", safe="@")


def get_converted_path(request: ConvertRequest, from_hub: bool) -> Path:
    """Return the cache path NAME-DTYPE-SOURCE.VERSION.gguf. VERSION hashes the source files and CONVERTER_VERSION."""
    stats = [Path(request.directory, file).stat() for file in request.files]
    # Only ctime detects a replacement that preserves size and mtime. A hub directory is named after its commit and
    # does not need it, so that a cache stays valid when it is copied into a container image.
    timestamps = [int(stat.st_mtime) if from_hub else (stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    version = _hash_values(
        request.directory, request.files, [stat.st_size for stat in stats], timestamps, CONVERTER_VERSION
    )
    label = re.sub(r"[^A-Za-z0-9_]+", "-", request.name)[-80:] + "-mmproj" * request.projector_only
    source_hash = _hash_values(request.name if from_hub else request.directory)
    return get_cache_directory("models") / f"{label}-{request.dtype or 'default'}-{source_hash}.{version}.gguf"


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def is_complete(path: Path) -> bool:
    """Return False if the GGUF file at `path` is missing or corrupt, for example after a copy to a full disk."""
    try:
        check_gguf(path)
    except (StartupError, FileNotFoundError):  # another process may be replacing it
        return False
    return True


def lock_until_exit(path: Path) -> None:
    """Hold a shared lock so that other servers do not delete `path` as outdated: a restarted engine reopens it."""
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)  # released at exit


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path | None]:
    """Lock the conversion, yield a temporary path, and rename it to `output_path` on success.

    Yields None if another process completed `output_path` first. Deletes outdated versions that no server has locked.
    """
    stem = output_path.name.split(".")[0]
    temporary_path = output_path.with_name(f"{stem}.partial")  # a fixed name, so a retry overwrites a killed run's file
    with output_path.with_name(f"{stem}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_complete(output_path):  # a corrupt file is deleted or replaced only under this lock
            yield None
            return
        for outdated_path in output_path.parent.glob(f"{stem}.*.gguf"):
            with suppress(BlockingIOError), outdated_path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                outdated_path.unlink()
        try:
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.rename(output_path)
        finally:
            temporary_path.unlink(missing_ok=True)
