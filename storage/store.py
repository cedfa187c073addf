"""Reading and writing a store's files, in a local folder or at an object-store URL."""

import json
import os
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
import pyarrow as pa

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.locations import is_url
from pplflow.storage import layout, locks, parquet
from pplflow.storage.keys import key_of
from pplflow.storage.schemas import SCHEMAS

Value = TypeVar("Value")


class StoreError(PplflowError):
    """The store cannot be read or written, which is no checkpoint's fault."""


class LockedError(StoreError):
    """Another process holds the lock, and the caller chose not to wait."""


class Entry(NamedTuple):
    size: int
    modified: float


@dataclass(frozen=True)
class Store:
    """Paths are relative to `location`. A file appears whole or not at all."""

    location: str
    dry_run: bool = False  # drop every write

    @classmethod
    def open(cls, location: str | os.PathLike[str], *, dry_run: bool = False) -> "Store":
        store = cls(layout.absolute_location(location), dry_run)
        # Before the marker is looked for: a run that is creating the store writes that first.
        taken = [table for table in layout.TABLE_DEPTHS if store.exists(table)]
        if store.exists(layout.MARKER):
            layout.check_format(store.read_bytes(layout.MARKER), store.location)
        elif taken:
            raise layout.MarkerError(
                f"{store.location} is not a store, yet has a folder '{taken[0]}' that a store "
                "would use: choose another place"
            )
        return store

    @classmethod
    def create(cls, location: str | os.PathLike[str]) -> "Store":
        """Open the store for writing, making whatever it lacks."""
        store = cls.open(location)
        if not store.exists(layout.MARKER):
            store.write_bytes(layout.MARKER, layout.marker())
        for table in layout.TABLE_DEPTHS:
            if not store.exists(layout.seed_file(table)):
                store.write(layout.seed_file(table), [])
        views = layout.views_sql().encode()
        if not store.exists(layout.VIEWS) or store.read_bytes(layout.VIEWS) != views:
            store.write_bytes(layout.VIEWS, views)
        return store

    @cached_property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        try:
            # Other processes write too, so no listing may be cached.
            return fsspec.url_to_fs(self.location, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            advice = "install 'pplflow[s3]'" if self.location.startswith("s3") else error
            raise InputError(f"cannot open the store at {self.location}: {advice}") from None

    def url(self, path: str) -> str:
        return f"{self.location}/{path}"

    def exists(self, path: str) -> bool:
        with self._trying("read", path):
            return bool(self.filesystem.exists(self.url(path)))

    def files_in(self, folder: str) -> set[str]:
        with self._trying("list", folder), suppress(FileNotFoundError):
            entries = self.filesystem.ls(self.url(folder), detail=False)
            return {f"{folder}/{entry.rpartition('/')[2]}" for entry in entries}
        return set()

    def listing(self, folder: str) -> dict[str, Entry]:
        """Like `files_in`, less the subfolders, and with sizes and times."""
        with self._trying("list", folder), suppress(FileNotFoundError):
            return {
                f"{folder}/{file['name'].rpartition('/')[2]}": Entry(
                    file["size"], self._modified(file)
                )
                for file in self.filesystem.ls(self.url(folder), detail=True)
                if file["type"] == "file"
            }
        return {}

    def read_bytes(self, path: str) -> bytes:
        with self._trying("read", path):
            return bytes(self.filesystem.cat_file(self.url(path)))

    def read(self, path: str, columns: Sequence[str] | None = None) -> pa.Table:
        data = self.read_bytes(path)
        if not parquet.is_intact(data):
            raise StoreError(f"{self.url(path)} is damaged: run `pplflow store verify`")
        return parquet.decode(data, columns)

    def write(self, path: str, tables: Iterable[pa.Table]) -> None:
        table = path.partition("/")[0]
        data = parquet.encode(SCHEMAS[table], tables)
        self.write_bytes(path, data)
        if table in layout.COPIED_TABLES and path != layout.seed_file(table):
            self.write_bytes(layout.copy_of(path), data)

    def write_rows(self, path: str, rows: Sequence[dict[str, Any]]) -> None:
        self.write(path, [pa.Table.from_pylist(rows, SCHEMAS[path.partition("/")[0]])])

    def write_bytes(self, path: str, data: bytes) -> None:
        if self.dry_run:
            return
        with self._trying("write", path):
            if is_url(self.location):
                self.filesystem.pipe_file(self.url(path), data)
            else:
                _publish(data, Path(self.url(path)), Path(self.url("staging")))

    def delete(self, paths: Collection[str]) -> None:
        """One by one: fsspec's bulk form would read a bracket in the location as a pattern."""
        for path in paths:
            with self._trying("delete", path), suppress(FileNotFoundError):
                self.filesystem.rm_file(self.url(path))

    def recall(self, key: str) -> Any:
        """A JSON value noted under `key`, or None. Notes only save work: any may be deleted."""
        with suppress(StoreError, ValueError):
            seal, value = json.loads(self.read_bytes(f"memos/{key}.json"))
            if seal == key_of(key, value):
                return value
        return None

    def note(self, key: str, value: object) -> None:
        self.write_bytes(f"memos/{key}.json", json.dumps([key_of(key, value), value]).encode())

    def remembered(self, key: str, compute: Callable[[], Value]) -> Value:
        value: Value | None = self.recall(key)
        if value is None:
            value = compute()
            self.note(key, value)
        return value

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[None]:
        """Be the only holder of `name`, among all processes and hosts that use the store."""
        path = f"locks/{name}"
        if is_url(self.location):
            attempt = partial(locks.lock_by_ticket, self, path)
        else:
            attempt = partial(locks.lock_file, self.url(path))
        with self._trying("lock", path):
            release = locks.keep_trying(attempt) if wait else attempt()
        if release is None:
            raise LockedError(f"{self.url(path)} is held by another run")
        try:
            yield
        finally:
            release()

    @contextmanager
    def _trying(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except PplflowError:
            raise
        except Exception as error:  # each object store's client has errors of its own
            reason = getattr(error, "strerror", None) or error
            raise StoreError(f"cannot {verb} {self.url(path)}: {reason}") from error

    def _modified(self, file: dict[str, Any]) -> float:
        if not is_url(self.location):
            return float(file["mtime"])
        when = file.get("LastModified") or self.filesystem.modified(file["name"])
        return float(when.timestamp())


def _publish(data: bytes, target: Path, staging: Path) -> None:
    """Write outside every glob, sync, then rename, so that not even a power cut leaves half."""
    draft = staging / uuid.uuid4().hex
    staging.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
