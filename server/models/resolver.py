"""Resolve the value of `-p` to GGUF files on disk.

This runs in the API server, so downloads and conversions run in a converter worker.
"""

import os
import subprocess
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import StartupError
from ..ipc.channel import get_worker_module
from ..ipc.converter_messages import (
    ConverterResponse,
    ConvertRequest,
    DownloadFileRequest,
    DownloadRequest,
    Repository,
    Snapshot,
)
from ..ipc.model_files import ModelFiles
from . import model_cache
from .gguf_header import check_gguf
from .hf_config import read_json
from .model_selection import (
    CONFIG_PATTERNS,
    DTYPES,
    UNQUANTIZED,
    WEIGHT_PATTERNS,
    filter_by_patterns,
    get_explicit_dtype,
    has_quantized_name,
    is_gguf,
    list_shards,
    parse_repository,
    select_model_files,
    select_projector,
    strip_shard_suffix,
)
from .sentence_transformers import SENTENCE_CONFIG, read_max_seq_length

NO_PROJECTOR = "none"


def resolve_model(
    spec: str, dtype: str | None = None, with_weights: bool = True, mmproj: str | None = None
) -> ModelFiles:
    """Return the files of the model that `spec` names, blocking to download and convert it. Raises StartupError.

    With with_weights=False, only the tokenizer's files are required. `mmproj` is the path of a projector that replaces
    the model's own, or NO_PROJECTOR.
    """
    if not mmproj:
        return _resolve_spec(spec, dtype, with_weights, with_projector=with_weights)
    path = None if mmproj.lower() == NO_PROJECTOR else Path(mmproj).expanduser().absolute()
    if path and not (path.is_file() and os.access(path, os.R_OK)):
        raise StartupError(f"--mmproj {mmproj} is not a file, or is not readable.")
    if path:
        check_gguf(path)
    return replace(_resolve_spec(spec, dtype, with_weights, with_projector=False), projector_path=path and str(path))


def _resolve_spec(spec: str, dtype: str | None, with_weights: bool, with_projector: bool) -> ModelFiles:
    dtype = dtype.lower() if dtype else None
    if dtype and dtype not in (*DTYPES, UNQUANTIZED):
        raise StartupError(f"--dtype cannot be {dtype}. Choose from: {', '.join(DTYPES)}.")
    path = os.path.expanduser(spec if os.path.exists(spec) else spec.strip())
    try:
        if os.path.exists(path):
            return _resolve_local_path(Path(path).absolute(), dtype, with_weights, with_projector)
        if repository := parse_repository(path):
            return _resolve_repository(replace(repository, with_projector=with_projector), dtype, with_weights)
    except OSError as error:
        raise StartupError(f"Cannot prepare {spec}: {error}.") from error
    raise StartupError(f"There is no file or directory {spec!r}, and it is not a hub id such as org/repo.")


def _resolve_local_path(path: Path, dtype: str | None, with_weights: bool, with_projector: bool) -> ModelFiles:
    if path.is_file():
        if not filter_by_patterns([path.name], CONFIG_PATTERNS + WEIGHT_PATTERNS):
            sibling_files = [file.name for file in path.parent.glob("*")] if with_projector else []
            return _resolve_gguf(
                strip_shard_suffix(path.name), path.parent, list_shards(path.name), dtype, sibling_files
            )
        path = path.parent
    path = path.resolve()
    file_names = {str(file.relative_to(path)) for pattern in ("*", *CONFIG_PATTERNS) for file in path.glob(pattern)}
    files = select_model_files(str(path), sorted(file_names), None, dtype, with_weights)
    if is_gguf(files[0]):
        return _resolve_gguf(
            strip_shard_suffix(files[0]), path, files, dtype, list(file_names) if with_projector else []
        )
    if not with_weights:
        return ModelFiles(path.name, [], str(path))
    return _resolve_checkpoint(ConvertRequest(path.name, str(path), files, dtype), with_projector, from_hub=False)


def _resolve_repository(repository: Repository, dtype: str | None, with_weights: bool) -> ModelFiles:
    tag = repository.tag
    if tag and tag.lower() in DTYPES and dtype not in (None, UNQUANTIZED, tag.lower()):
        raise StartupError(f"{repository.id}:{tag} and --dtype {dtype} disagree. Give only one of them.")
    snapshot = model_cache.find_snapshot(repository, dtype, with_weights) or _run_converter_worker(
        DownloadRequest(repository, dtype, with_weights)
    )
    assert snapshot is not None
    files = select_model_files(repository.id, snapshot.files, tag, dtype, with_weights)
    if is_gguf(files[0]):
        sibling_files = snapshot.files if repository.with_projector else []
        return _resolve_gguf(repository.id, Path(snapshot.directory), files, dtype, sibling_files)
    if not with_weights:
        return ModelFiles(repository.id, [], snapshot.directory)
    _download_sentence_config(repository, snapshot)
    request = ConvertRequest(repository.id, snapshot.directory, files, tag.lower() if tag else dtype)
    return _resolve_checkpoint(request, repository.with_projector, from_hub=True)


def _download_sentence_config(repository: Repository, snapshot: Snapshot) -> None:
    """Download SENTENCE_CONFIG separately, so that a snapshot without it keeps its commit and starts offline."""
    directory = Path(snapshot.directory)
    if SENTENCE_CONFIG in snapshot.files and not (directory / SENTENCE_CONFIG).exists():
        try:
            _run_converter_worker(DownloadFileRequest(replace(repository, revision=directory.name), SENTENCE_CONFIG))
        except StartupError as error:
            print(f"max_seq_length is not applied until {SENTENCE_CONFIG} is downloaded. {error}", file=sys.stderr)


def _resolve_gguf(
    name: str, directory: Path, shards: list[str], dtype: str | None, sibling_files: list[str]
) -> ModelFiles:
    """Validate the shards, and the matching projector among `sibling_files` if there is one."""
    projector_file = select_projector(sibling_files, shards[0])
    for file in filter(None, [*shards, projector_file]):
        check_gguf(directory / file)
    if dtype == UNQUANTIZED and has_quantized_name(shards[0]):
        print(
            f"Scores are those of the quantized {shards[0]}. For exact ones, pass the original model.", file=sys.stderr
        )
    if (dtype := get_explicit_dtype(dtype)) and dtype not in shards[0].lower():
        print(f"{shards[0]} is served as it is: --dtype does not convert GGUF files.", file=sys.stderr)
    return ModelFiles(
        name,
        [str(directory / shard) for shard in shards],
        projector_path=projector_file and str(directory / projector_file),
    )


def _resolve_checkpoint(request: ConvertRequest, with_projector: bool, from_hub: bool) -> ModelFiles:
    if request.dtype == UNQUANTIZED:
        request = replace(request, dtype="f32")
    config_directory = request.directory if "tokenizer.json" in request.files else None
    model = ModelFiles(request.name, [_ensure_converted(request, from_hub)], config_directory)
    model = replace(model, max_embedding_tokens=read_max_seq_length(Path(request.directory)))
    if with_projector and "vision_config" in read_json(Path(request.directory, "config.json")):
        return replace(model, projector_path=_ensure_converted(replace(request, projector_only=True), from_hub))
    return model


def _ensure_converted(request: ConvertRequest, from_hub: bool) -> str:
    """Return the path of the cached conversion, converting first if it is missing or corrupt."""
    output_path = model_cache.get_converted_path(request, from_hub)
    if not model_cache.is_complete(output_path):
        _run_converter_worker(replace(request, output_path=str(output_path)))
    model_cache.lock_until_exit(output_path)
    return str(output_path)


def _run_converter_worker(request: DownloadRequest | DownloadFileRequest | ConvertRequest) -> Snapshot | None:
    """Run `request` in a new converter worker and wait for it. Only a DownloadRequest returns a snapshot."""
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", get_worker_module("converter_worker")],
        stdin=subprocess.PIPE,  # stays open: the child exits when it closes
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
        start_new_session=True,  # the API server handles SIGINT
    ) as child:
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(msgspec.json.encode(request) + b"\n")
        child.stdin.flush()
        response_json = child.stdout.read()
        child.wait()
    if not response_json:
        raise StartupError(f"The converter worker exited with status {child.returncode}. Start again to retry.")
    response = msgspec.json.decode(response_json, type=ConverterResponse)
    if response.error:
        raise StartupError(response.error)
    return response.snapshot
