"""Download the required files of a hub repository into the standard Hugging Face cache."""

from pathlib import Path

import httpx2
from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
from tqdm import tqdm

from ..errors import StartupError
from ..ipc.converter_messages import Repository, Snapshot
from . import model_cache
from .convert.architectures import get_architecture
from .hf_config import read_json
from .model_selection import is_gguf, list_required_files, select_model_files

HUB_REQUEST_TIMEOUT = 20  # seconds
LOGIN_HINT = "run `hf auth login` or set HF_TOKEN"


def download_snapshot(repository: Repository, dtype: str | None, with_weights: bool = True) -> Snapshot:
    """Download from the hub. If the hub request fails, use a snapshot that is already in the Hugging Face cache."""
    try:
        return _download_from_hub(repository, dtype, with_weights)
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled, httpx2.TransportError) as error:
        if snapshot := _find_unrecorded_snapshot(repository, dtype, with_weights):
            return snapshot
        raise StartupError(_describe_hub_error(error, repository)) from error


def download_file(repository: Repository, file: str) -> None:
    # This request fails at once when the hub is unreachable, whereas hf_hub_download retries with backoff.
    get_hf_file_metadata(hf_hub_url(repository.id, file, revision=repository.revision), timeout=HUB_REQUEST_TIMEOUT)
    hf_hub_download(repository.id, file, revision=repository.revision)


def _describe_hub_error(error: Exception, repository: Repository) -> str:
    match error:
        case errors.GatedRepoError():
            return f"it is gated. Accept its terms on its Hugging Face page, then {LOGIN_HINT}."
        case errors.RepositoryNotFoundError():
            return f"there is no such directory, and no such repository. If it is private, {LOGIN_HINT}."
        case errors.RevisionNotFoundError():
            return f"it has no revision {repository.revision}."
        case errors.HfHubHTTPError(response=response):
            status = f"{response.status_code} {response.reason_phrase}"
            return f"there is no such directory, and the hub returned {status}."
    return f"it is not on this disk, and the hub cannot be reached ({error})."


def _download_from_hub(repository: Repository, dtype: str | None, with_weights: bool) -> Snapshot:
    info = HfApi().model_info(repository.id, revision=repository.revision, timeout=HUB_REQUEST_TIMEOUT)
    repository_files = [file.rfilename for file in info.siblings or []]
    files = list_required_files("it", repository_files, repository, dtype, with_weights)
    # Download the weights last, so that an unsupported architecture fails before the long download.
    for file in sorted(files, key=_is_weights_file):
        progress_class = tqdm if _is_weights_file(file) else None  # the client's default bar needs a terminal
        path = Path(hf_hub_download(repository.id, file, revision=info.sha, tqdm_class=progress_class))
        if with_weights and file == "config.json":
            get_architecture(read_json(path))
    snapshot = Snapshot(str(path.parents[file.count("/")]), repository_files)
    model_cache.record_snapshot(repository, snapshot)
    return snapshot


def _is_weights_file(file: str) -> bool:
    return is_gguf(file) or file.endswith(".safetensors")


def _find_unrecorded_snapshot(repository: Repository, dtype: str | None, with_weights: bool) -> Snapshot | None:
    """Return a snapshot that another program, such as `hf download`, cached.

    It is not recorded in the model cache, since only the hub has the complete file list.
    """
    try:
        # Ignoring all files makes snapshot_download accept a partial snapshot.
        directory = snapshot_download(
            repository.id, revision=repository.revision, local_files_only=True, ignore_patterns="*"
        )
        repository_files = [str(file.relative_to(directory)) for file in Path(directory).rglob("*") if file.is_file()]
        select_model_files(repository.id, repository_files, repository.tag, dtype, with_weights)
    except (errors.LocalEntryNotFoundError, StartupError):
        return None
    return Snapshot(directory, repository_files)
