from pathlib import Path

import pytest

from server.ipc.converter_messages import ConvertRequest
from server.models.convert.converter import convert_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of converted files."""
    monkeypatch.setenv("TOKENWEIR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def converted(tmp_path):
    """A function that converts a checkpoint directory in this process, avoiding a worker's startup time."""

    def convert_directory(directory: Path, dtype="f32"):
        output_path = tmp_path / f"{directory.name}-{dtype}.gguf"
        convert_model(
            ConvertRequest("tiny", str(directory), [file.name for file in directory.iterdir()], dtype), output_path
        )
        return output_path

    return convert_directory
