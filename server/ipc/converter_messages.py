"""Messages between the API server and the converter worker, which downloads and converts models."""

from msgspec import Struct, field


class Repository(Struct, frozen=True):
    id: str
    revision: str = "main"
    tag: str | None = None  # a quantization type such as Q4_K_M, or a GGUF file's name
    with_projector: bool = True  # also select the GGUF model's projector file


class DownloadRequest(Struct, tag=True):
    repository: Repository
    dtype: str | None
    with_weights: bool = True


class DownloadFileRequest(Struct, tag=True):
    """Add one file to the snapshot of the commit in `repository.revision`."""

    repository: Repository
    file: str


class ConvertRequest(Struct, tag=True):
    name: str
    directory: str
    files: list[str]  # the model's files, relative to `directory`
    dtype: str | None
    output_path: str = ""
    projector_only: bool = False  # convert the vision projector instead of the language model


class Snapshot(Struct):
    """One commit of a repository."""

    directory: str = field(name="folder")  # existing cache records use this JSON key
    files: list[str]  # every file of the commit, downloaded or not


class ConverterResponse(Struct):
    error: str | None = None
    snapshot: Snapshot | None = None
