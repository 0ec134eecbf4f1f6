"""Identifies the code and the weights that an API server and its replicas must have in common."""

from hashlib import sha256
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent.parent


def hash_source_code(directory: Path = PACKAGE_DIRECTORY) -> str:
    """Hash every module. A message's class name, field order or meaning can change while `__version__` does not."""
    digest = sha256()
    for path in sorted(directory.rglob("*.py")):
        digest.update(sha256(path.relative_to(directory).as_posix().encode() + b"\0" + path.read_bytes()).digest())
    return digest.hexdigest()


# Computed at import, so that it describes the code that this process runs even after an upgrade on disk.
CODE_DIGEST = hash_source_code()


def get_compatibility_key(model_digest: str) -> str:
    return f"{CODE_DIGEST}:{model_digest}"
