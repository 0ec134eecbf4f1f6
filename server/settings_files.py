"""Reads the text files that flags name."""

from pathlib import Path

from .errors import StartupError
from .settings import Settings


def read_chat_template(settings: Settings) -> str | None:
    return read_flag_file(settings.chat_template, "--chat-template") if settings.chat_template else None


def read_api_keys(settings: Settings) -> list[str]:
    """Return the keys of --api-key and --api-key-file."""
    keys = list(settings.api_key or ())
    if settings.api_key_file:
        lines = map(str.strip, read_flag_file(settings.api_key_file, "--api-key-file").splitlines())
        file_keys = [line for line in lines if line and not line.startswith("#")]
        if not file_keys:
            raise StartupError(f"--api-key-file {settings.api_key_file} holds no keys.")
        keys += file_keys
    if keys and settings.no_auth:
        raise StartupError("--no-auth cannot be given with an API key.")
    return keys


def read_flag_file(path: Path, flag: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {path}: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"Cannot read {flag} {path}: save it as UTF-8.") from None
