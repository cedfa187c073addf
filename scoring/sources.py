"""From a model's name or path to the local files that define it."""

import re
from dataclasses import dataclass
from pathlib import Path

from pplflow.config.errors import InputError
from pplflow.scoring.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    code_files,
    is_complete,
    read_json,
    tokenizer_files,
    weight_files,
)

__all__ = [
    "Source",
    "check_exists",
    "is_complete",
    "locate",
    "locate_tokenizer",
    "model_files",
    "tokenizer_files",
    "tokenizer_folder",
]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./+-]+)?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Source:
    folder: Path
    base: Path | None = None  # the model under a PEFT adapter
    revision: str | None = None  # the commit, for a model from the Hub


def check_exists(name_or_path: str) -> None:
    """Raise an InputError for a missing folder or an unknown model, and download nothing."""
    if _local_folder(name_or_path) is None:
        from pplflow.scoring import hub

        hub.look_up(name_or_path)


def locate(name_or_path: str) -> Source:
    """Find a folder, or download a Hub model given as `name` or `name@revision`."""
    folder, revision = _resolve(name_or_path, weights=True)
    return Source(folder, _base(folder, weights=True), revision)


def locate_tokenizer(name_or_path: str) -> Path:
    folder, _ = _resolve(name_or_path, weights=False)
    if tokenizer_files(folder):
        return folder
    return tokenizer_folder(Source(folder, _base(folder, weights=False)))


def tokenizer_folder(source: Source) -> Path:
    for folder in (source.folder, source.base):
        if folder and tokenizer_files(folder):
            return folder
    raise InputError(
        f"{source.folder} has no tokenizer. "
        "Name a folder or Hub model that has the right one with --tokenizer."
    )


def model_files(source: Source) -> list[Path]:
    """All files that decide the model's losses, and no others."""
    model = source.base or source.folder
    files = [model / CONFIG, *weight_files(model), *code_files(model / CONFIG)]
    if source.base:
        files += [source.folder / ADAPTER_CONFIG, *weight_files(source.folder, ADAPTER_WEIGHTS)]
    return files


def _local_folder(name_or_path: str) -> Path | None:
    """The folder of that name, or None if the name is one to ask the Hub for."""
    path = Path(name_or_path).expanduser()
    if name_or_path and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise InputError(f"{name_or_path} is a file. Give the folder that holds the model.")
    if not _HUB_NAME.fullmatch(name_or_path):
        raise InputError(f"There is no model folder {name_or_path!r}. Check the path.")
    return None


def _resolve(name_or_path: str, *, weights: bool) -> tuple[Path, str | None]:
    if folder := _local_folder(name_or_path):
        return folder, None
    from pplflow.scoring import hub

    folder = hub.fetch(name_or_path, weights=weights)
    return folder, folder.name


def _base(folder: Path, *, weights: bool) -> Path | None:
    if not (folder / ADAPTER_CONFIG).is_file():
        return None
    if weight_files(folder):  # saved together with its base
        return folder
    adapter = read_json(folder / ADAPTER_CONFIG)
    name = adapter.get("base_model_name_or_path") or ""
    if adapter.get("revision") and not Path(name).is_dir():
        name += f"@{adapter['revision']}"
    try:
        base, _ = _resolve(name, weights=weights)
    except InputError as error:
        raise InputError(
            f"Cannot find base_model_name_or_path of {folder / ADAPTER_CONFIG}: {error}"
        ) from None
    if (base / ADAPTER_CONFIG).is_file():
        raise InputError(f"The base of {folder} is itself an adapter. Merge {base} first.")
    return base
