"""Fetch from the Hugging Face Hub only the files that scoring needs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from pplflow.config.errors import InputError, PplflowError
from pplflow.scoring import folders

_SMALL_FILES = (folders.CONFIG, folders.ADAPTER_CONFIG, "*.py", *folders.TOKENIZER_FILES)
_LOOKUP_TIMEOUT_SECONDS = 20
_PARALLEL_DOWNLOADS = 8


def look_up(name: str) -> list[str] | Path:
    """A repository's file names or, where the Hub does not give them, its folder in the cache."""
    repository, revision = _split(name)
    try:
        info = HfApi().model_info(repository, revision=revision, timeout=_LOOKUP_TIMEOUT_SECONDS)
    except HFValidationError:
        raise InputError(f"There is no model folder {name!r}. Check the path.") from None
    except Exception as error:  # the HTTP client, and so its errors, differ between versions
        if cached := _cached(name):
            return cached
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            raise InputError(
                f"{name} is neither a folder nor a model that the Hugging Face Hub lets you "
                "read. Check the name, and for a private model run `hf auth login`."
            ) from None
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error).__name__
        raise InputError(
            f"{name} is neither a folder nor in the Hugging Face cache, and the Hub cannot be "
            f"reached ({reason}). Check the name and the connection."
        ) from None
    return [file.rfilename for file in info.siblings or []]


def fetch(name: str, *, weights: bool) -> Path:
    """Return the cache folder of `name` or `name@revision`. It is named for the commit."""
    listing = look_up(name)
    folder = listing if isinstance(listing, Path) else _snapshot(name, listing, weights)
    if weights and not folders.is_complete(folder):
        raise InputError(
            f"The weights of {name} are missing or cut short in {folder}. "
            "Run again with the Hub in reach, after deleting any damaged file."
        )
    return folder


def _snapshot(name: str, listing: list[str], weights: bool) -> Path:
    repository, revision = _split(name)
    small = sorted(folders.matching(listing, _SMALL_FILES), key=lambda file: "/" in file)
    entries = _preferred_weights(listing) if weights else []
    if not small or (weights and not entries):
        raise InputError(f"{name} holds no model in transformers' format. Choose another.")
    # The first file pins the commit, and leaves it in the cache for a later run offline.
    folder = _download(repository, small[0], revision).parent
    download = partial(_download, repository, revision=folder.name)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(download, small + entries))
        for entry in entries:
            list(pool.map(download, folders.shards_of(folder / entry)))
    return folder


def _split(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, revision or None


def _preferred_weights(listing: list[str]) -> list[str]:
    formats: list[tuple[str, ...]] = [folders.MODEL_WEIGHTS]
    if folders.ADAPTER_CONFIG in listing:
        formats.append(folders.ADAPTER_WEIGHTS)
    return [name for each in formats for name in [name for name in each if name in listing][:1]]


def _cached(name: str) -> Path | None:
    repository, revision = _split(name)
    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    except FileNotFoundError:
        return None


def _download(repository: str, file: str, revision: str | None) -> Path:
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        if isinstance(error, GatedRepoError):
            raise InputError(
                f"{repository} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from None
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise PplflowError(f"Downloading {file} of {repository} failed: {reason}") from error
