"""Where a record's id, language and domain come from, and which fields are left for `meta`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import PurePosixPath
from typing import Any

from pplflow.config.corpus import CorpusConfig, LabelSource, stem
from pplflow.config.errors import InputError
from pplflow.corpora.fields import MISSING, as_object, find_key, is_null, look_up
from pplflow.corpora.sources import Part
from pplflow.corpora.text import Record

Getter = Callable[[Record], Any]

_USUAL_NAMES = {
    "id": ("id", "doc_id", "document_id", "docid", "_id", "uid", "uuid"),
    "language": ("language", "lang", "language_code", "lang_code", "locale"),
    "domain": ("domain", "pile_set_name", "redpajama_set_name"),
}


@dataclass(frozen=True, slots=True)
class Layout:
    """How to label the records that have one set of keys. None stands for no such field."""

    id: Getter | None
    language: Getter | None
    domain: Getter | None
    others: tuple[str, ...]


def named_fields(config: CorpusConfig) -> dict[str, str | None]:
    """The labels that come from records, each with the field that the config names, if any."""
    named = {"id": config.id_field}
    if not (config.language or config.language_from):
        named["language"] = config.language_field
    if not (config.domain or config.domain_from):
        named["domain"] = config.domain_field
    return named


def find_layout(
    keys: tuple[str, ...], content: Collection[str], config: CorpusConfig, used: dict[str, str]
) -> Layout:
    """Lay out records with these keys. Each field is noted in `used` once it is found."""
    taken = {find_key(keys, name) for name in content}
    free = tuple(key for key in keys if key not in taken)
    container = find_key(free, "meta", "metadata")
    getters: dict[str, Getter] = {}
    for role, named in named_fields(config).items():
        usual = _USUAL_NAMES[role]
        if role == "domain" and "added" in keys:  # Dolma's form; elsewhere it may be a URL
            usual = (*usual, "source")
        key = find_key(keys, named) if named else find_key(free, *usual)
        if key is not None:
            getters[role] = itemgetter(key)
            used.setdefault(role, key)
            taken.add(key)
        elif named:
            getters[role] = _at_path(named, role, used)
        elif container:
            getters[role] = _within(container, role, used)
    others = tuple(key for key in keys if key not in taken)
    return Layout(getters.get("id"), getters.get("language"), getters.get("domain"), others)


def default_labels(config: CorpusConfig, part: Part) -> tuple[str, str]:
    """The language and domain of a part's records that give none."""
    language = _from_name(part, config.language_from) if config.language_from else config.language
    domain = _from_name(part, config.domain_from) if config.domain_from else config.domain
    return as_label(language) or "unknown", as_label(domain) or as_label(config.label)


def as_id(value: Any) -> str:
    """Empty where there is none."""
    if isinstance(value, str):
        return value if value.strip() else ""
    if isinstance(value, dict) and len(value) == 1:  # as in MongoDB's {"$oid": ...}
        return as_id(*value.values())
    return "" if is_null(value) else str(value)


def as_label(value: Any) -> str:
    """Trimmed and case-folded; empty where there is none."""
    if isinstance(value, str):
        return _fold(value)
    if isinstance(value, list | dict):
        raise InputError(
            f"a label must be one value, not {value!r:.40}; name another field with "
            "`language_field` or `domain_field`, or set `language` or `domain`"
        )
    return "" if is_null(value) else _fold(str(value))


@lru_cache(maxsize=4096)
def _fold(label: str) -> str:
    label.encode()  # refuses a lone surrogate
    return label.strip().casefold()


def _at_path(path: str, role: str, used: dict[str, str]) -> Getter:
    def get(record: Record) -> Any:
        value = look_up(record, path)
        if value is not MISSING:
            used.setdefault(role, path)
        return value

    return get


def _within(container: str, role: str, used: dict[str, str]) -> Getter:
    def get(record: Record) -> Any:
        inner = as_object(record[container])
        key = find_key(tuple(inner), *_USUAL_NAMES[role]) if isinstance(inner, dict) else None
        if key is None or isinstance(inner[key], list | dict):
            return None
        if role not in used:
            used[role] = f"{container}.{key}"
        return inner[key]

    return get


def _from_name(part: Part, source: LabelSource) -> str:
    path = PurePosixPath(part.where)
    if source == "file":
        return stem(path.name)
    if source == "top-folder" and "/" in part.name:
        return part.name.partition("/")[0]
    return path.parent.name
