"""Find a record's fields by name, in any letter case, or by dotted path."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from pplflow.config.errors import InputError
from pplflow.corpora.text import Record

MISSING: Any = object()
_MOST_FIELDS_LISTED = 30


@lru_cache(maxsize=1024)
def find_key(keys: tuple[str, ...], *names: str) -> str | None:
    """The key that spells the earliest of `names`."""
    folded = {str(key).strip().casefold(): key for key in reversed(keys)}
    for name in names:
        if name in keys:
            return name
        if name.casefold() in folded:
            return folded[name.casefold()]
    return None


def look_up(node: Any, path: str) -> Any:
    """The value at `path`, or `MISSING`. A key that has dots of its own comes first."""
    if not isinstance(node, dict):
        return MISSING
    keys = tuple(node)
    if (key := find_key(keys, path)) is not None:
        return node[key]
    head, dot, rest = path.partition(".")
    if dot and (key := find_key(keys, head)) is not None:
        return None if node[key] is None else look_up(as_object(node[key]), rest)
    return MISSING


def as_object(value: Any) -> Any:
    """Tables hold a nested object as JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            return from_json(value)
    return value


def required(record: Record, path: str) -> Any:
    value = record[path] if path in record else look_up(record, path)
    if value is MISSING:
        raise InputError(f"no field {path!r}; the fields are {list_fields(record)}")
    return value


def required_text(record: Record, path: str) -> str:
    """The text at `path`, empty for null."""
    value = required(record, path)
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    raise InputError(f"field {path!r} holds {value!r:.40}, not text; make it a string")


def is_null(value: Any) -> bool:
    return value is None or value is MISSING or value != value  # pandas writes NaN for null


def list_fields(record: Record) -> str:
    paths: list[str] = []
    for key, value in record.items():
        nested = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else []
        paths += nested or [key]
    listed = ", ".join(f"{path!r:.60}" for path in paths[:_MOST_FIELDS_LISTED])
    return listed + ", ..." * (len(paths) > _MOST_FIELDS_LISTED) or "none"
