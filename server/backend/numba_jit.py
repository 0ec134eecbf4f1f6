"""numba decorators, and the disk cache of the machine code that they compile.

numba's own cache misses a change in a file that a function inlines, and fails for good on a damaged file. Here a cache
directory is named by a hash of a module and of all that it imports from this package, and each file has a checksum.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import pickle
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, ccallback, compiler, serialize, sigutils

from ..paths import get_cache_directory

JitFunction = TypeVar("JitFunction", bound=Callable[..., Any])

MAX_UNUSED_SECONDS = 7 * 24 * 3600
CHECKSUM_BYTES = hashlib.sha256().digest_size
RELATIVE_IMPORT = re.compile(r"^\s*from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def _open_cache_root() -> Path | None:
    try:
        root = get_cache_directory("compiled")
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:  # as in a container with no home
        print(f"Each start compiles anew, until TOKENWEIR_CACHE names a writable directory: {error}", file=sys.stderr)
        return None
    return root


JIT_CACHE_DIRECTORY = _open_cache_root()


def find_sources(module_path: Path) -> set[Path]:
    """Return module_path and every file that it reaches through relative imports."""
    sources, pending = set[Path](), [module_path]
    while pending:
        if (path := pending.pop()) in sources or not path.is_file():
            continue
        sources.add(path)
        for dots, module, names in RELATIVE_IMPORT.findall(path.read_text(encoding="utf-8")):
            target = path.parents[len(dots) - 1].joinpath(*module.split("."))
            for candidate in (target, *(target / name for name in re.findall(r"\w+", names))):
                pending += [Path(f"{candidate}.py"), candidate / "__init__.py"]
    return sources


@functools.cache
def open_cache_directory(module_path: str) -> Path | None:
    """Return the directory for results that depend on a module's code, or None if the cache is not writable.

    The directory is marked as used, and this process holds a shared lock on it until it exits.
    """
    if not JIT_CACHE_DIRECTORY:
        return None
    sources = b"".join(path.read_bytes() for path in sorted(find_sources(Path(module_path))))
    directory = JIT_CACHE_DIRECTORY / hashlib.sha256(sources + numba.__version__.encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):  # it is new, another user owns it, or the file system has no locks
        os.utime(directory)
    directory.mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    delete_unused_directories(JIT_CACHE_DIRECTORY)
    return directory


def delete_unused_directories(root: Path) -> None:
    """Delete each directory in root that no process has locked and none has used for MAX_UNUSED_SECONDS."""
    cutoff = time.time() - MAX_UNUSED_SECONDS
    for directory in root.iterdir():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # locked, or deleted by another process
            if directory.stat().st_mtime > cutoff:
                continue
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Version 0.1 neither marks nor locks its directory: only the access times show that it is in use.
            if all(path.stat().st_atime < cutoff for path in directory.rglob("*.nb[ic]")):
                shutil.rmtree(directory)


def read_cache_file(path: Path) -> bytes | None:
    """Return what write_cache_file stored at path, or None if the file is missing, unreadable or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def write_cache_file(path: Path, payload: bytes) -> None:
    """Replace the file at path atomically, with a checksum followed by payload."""
    path.parent.mkdir(parents=True, exist_ok=True)  # a user may clear the cache at any time
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class _FunctionCache(caching.NullCache):  # type: ignore[misc]
    """numba's cache interface, with one file for each signature and CPU, so that there is no index to damage."""

    def __init__(self, function: Any, directory: Path) -> None:
        self._function, self._directory = function, directory

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        function = self._function
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        argument_types, _ = sigutils.normalize_signature(signature)
        key = function.__module__, function.__qualname__, argument_types, closure, codegen.magic_tuple(), sys.version
        return self._directory / f"{function.__name__}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        payload = read_cache_file(self._get_path(signature, target_context.codegen()))
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(payload)) if payload else None

    def save_overload(self, signature: Any, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "cached code must hold no address of this process"
        write_cache_file(self._get_path(signature, result.codegen), serialize.dumps(result._reduce()))


def _enable_cache(compiled: Any, function: Any) -> None:
    if directory := open_cache_directory(function.__code__.co_filename):
        compiled._cache = _FunctionCache(function, directory)


def jit(function: JitFunction) -> JitFunction:
    """Compile a function that Python calls, on its first call. It releases the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    _enable_cache(dispatcher, function)
    return cast(JitFunction, dispatcher)


def compile_callback(function: Callable[..., Any], signature: str) -> Any:
    """Compile a function that C calls, as numba.cfunc does. It cannot allocate memory."""
    options = {"error_model": "numpy", "_nrt": False}
    callback = ccallback.CFunc(function, sigutils.normalize_signature(signature), locals={}, options=options)
    _enable_cache(callback, function)
    callback.compile()
    return callback
