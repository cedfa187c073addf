"""Where a corpus is, and which of its fields mean what."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from pplflow.config.base import Settings
from pplflow.config.locations import is_url

Format = Literal["json", "parquet", "csv", "tsv", "text"]
LabelSource = Literal["file", "folder", "top-folder"]
AnswerFormat = Literal["from-0", "from-1", "text"]
Name = Annotated[str, Field(min_length=1)]

_DATA_SUFFIXES = re.compile(
    r"(?<=.)(\.(jsonl?|ndjson|parquet|[ct]sv|txt|md|raw))?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE
)
_ESCAPED = re.compile(r"\[([*?[])]")
_WILDCARD = re.compile(r"\[[*?[]]|([*?[])")
# A secret key may hold a slash. Outside the web, a `?` with no `name=` after it is a wildcard.
_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!\d+/)[^\s@?]*@)?(?:[^/\s]*@)?")
_SIGNED_QUERY = re.compile(
    r"(https?://[^?\s]*(?=\?)|://[^?\s]*(?=\?[\w-]+=))[^\s'\"]*", re.IGNORECASE
)

LABEL_OPTIONS = (
    ("language", "language_field", "language_from"),
    ("domain", "domain_field", "domain_from"),
)
_EXCLUSIVE = (
    ("path", "dataset"),
    *LABEL_OPTIONS,
    ("text_field", "endings_field", "completion_field", "messages_field"),
    ("completion", "endings_field", "completion_field", "messages_field"),
    *(("dataset", key) for key in ("format", "unit", "language_from", "domain_from")),
)
_NEEDS = {
    "context_field": "endings_field",
    "endings_field": "context_field",
    "answer_field": "endings_field",
    "answer_format": "answer_field",
    "prompt_field": "completion_field",
    "completion_field": "prompt_field",
    "subset": "dataset",
    "revision": "dataset",
}


class CorpusConfig(Settings):
    """One corpus. A `*_field` is a field's name in any letter case, or a dotted path to it."""

    name: Name | None = None

    path: Name | None = None  # a file, folder, glob or URL
    format: Format | None = None  # by default, from each file's name
    encoding: Name = "utf-8"
    unit: Literal["file", "line", "paragraph"] | None = None  # of text files; by default, the file
    quoted: bool | None = None  # whether double quotes in a table enclose cells, or are text

    dataset: Name | None = None  # on the Hub, or a folder
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None

    text_field: Name | None = None
    id_field: Name | None = None
    language: Name | None = None
    language_field: Name | None = None
    language_from: LabelSource | None = None
    domain: Name | None = None
    domain_field: Name | None = None
    domain_from: LabelSource | None = None

    context_field: Name | None = None
    endings_field: Name | tuple[Name, ...] | None = None  # one list, or a field per ending
    answer_field: Name | None = None
    answer_format: AnswerFormat | None = None
    category_field: Name | None = None

    completion: Literal["last-word"] | None = None
    prompt_field: Name | None = None
    completion_field: Name | None = None
    messages_field: Name | None = None

    @field_validator("path", "dataset", mode="before")
    @classmethod
    def _accept_path_objects(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("encoding")
    @classmethod
    def _know_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}; try utf-16 or cp1252") from None
        return encoding

    @model_validator(mode="after")
    def _agree(self) -> Self:
        given = {key for key, value in self if value is not None}
        if not given & {"path", "dataset"}:
            raise ValueError("a corpus needs a `path` or a `dataset`")
        for keys in _EXCLUSIVE:
            if len(clash := [key for key in keys if key in given]) > 1:
                raise ValueError(f"set `{clash[0]}` or `{clash[1]}`, not both")
        for key, needed in _NEEDS.items():
            if key in given and needed not in given:
                raise ValueError(f"`{key}` needs `{needed}`")
        return self

    @property
    def origin(self) -> str:
        """The path or dataset, safe to show and to store."""
        return without_credentials(self.path or self.dataset or "")

    @property
    def label(self) -> str:
        """The name, else the file's or folder's. `news/en-*.txt` gives `news-en`."""
        if self.name:
            return self.name
        fixed, is_pattern = fixed_prefix(self.origin)
        if not is_pattern or os.path.lexists(self.origin):
            return stem(Path(self.origin).name) or "corpus"
        folder, _, start = fixed.rpartition("/")
        words = (Path(folder).name.strip("."), start.strip("-_. "))
        return "-".join(filter(None, words)) or "corpus"

    def anchored(self, folder: Path) -> Self:
        """Make a local path absolute against `folder`."""
        key, location = ("path", self.path) if self.path else ("dataset", self.dataset or "")
        if is_url(location):
            return self
        expanded = Path(os.path.expanduser(location))  # noqa: PTH111 (`~odd.txt` is a file name)
        if os.path.lexists(folder / expanded):
            absolute = _without_dots(folder.absolute() / expanded)
        elif key == "dataset" and not location.startswith((".", "~", "/")):
            return self
        else:
            parts = expanded.parts
            ups = next((i for i, part in enumerate(parts) if part != ".."), len(parts))
            base = _without_dots(folder.absolute().joinpath(*parts[:ups]))
            absolute = Path(glob.escape(str(base)), *parts[ups:])
        return self.model_copy(update={key: str(absolute)})


def without_credentials(text: str) -> str:
    """Drop the user, password and signed query of every URL in `text`."""
    return _SIGNED_QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text))


def fixed_prefix(pattern: str) -> tuple[str, bool]:
    """The literal text before a glob's first wildcard, and whether it has a wildcard."""
    end = next((found.start() for found in _WILDCARD.finditer(pattern) if found[1]), None)
    return _ESCAPED.sub(r"\1", pattern[:end]), end is not None


def stem(file_name: str) -> str:
    """A file's name without its format and compression."""
    return _DATA_SUFFIXES.sub("", file_name, count=1)


def _without_dots(path: Path) -> Path:
    """Resolve `..` as the system does, and keep the names after it, which may be links."""
    after = max((i + 1 for i, part in enumerate(path.parts) if part == ".."), default=0)
    return Path(*path.parts[:after]).resolve().joinpath(*path.parts[after:]) if after else path
