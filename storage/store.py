"""Reading and writing a store's files, in a local folder or at an object-store URL."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import pyarrow as pa
from filelock import FileLock

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.locations import cache_folder, is_url
from pplflow.storage import layout, parquet
from pplflow.storage.keys import key_of
from pplflow.storage.schemas import SCHEMAS

Value = TypeVar("Value")


class StoreError(PplflowError):
    """The store cannot be read or written, which is no checkpoint's fault."""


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
            raise InputError(
                f"{store.location} is not a store, yet has a folder '{taken[0]}' that a store "
                "would use: choose another place"
            )
        return store

    @classmethod
    def create(cls, location: str | os.PathLike[str]) -> "Store":
        """Open the store for writing, making whatever it lacks."""
        store = cls.open(location)
        if not store.exists(layout.MARKER):
            store.write_bytes(layout.MARKER, json.dumps({"format": layout.FORMAT_VERSION}).encode())
        for table in layout.TABLE_DEPTHS:
            if not store.exists(layout.seed_file(table)):
                store.write(layout.seed_file(table), [])
        views = layout.views_sql().encode()
        if not store.exists(layout.VIEWS) or store.read_bytes(layout.VIEWS) != views:
            store.write_bytes(layout.VIEWS, views)
        return store

    @cached_property
    def filesystem(self) -> fsspec.AbstractFileSystem:
        # Other processes write too, so no listing may be cached.
        return fsspec.url_to_fs(self.location, use_listings_cache=False)[0]

    def url(self, path: str) -> str:
        return f"{self.location}/{path}"

    def exists(self, path: str) -> bool:
        return bool(self.filesystem.exists(self.url(path)))

    def files_in(self, folder: str) -> set[str]:
        try:
            entries = self.filesystem.ls(self.url(folder), detail=False)
        except FileNotFoundError:
            return set()
        return {f"{folder}/{entry.rpartition('/')[2]}" for entry in entries}

    def read_bytes(self, path: str) -> bytes:
        try:
            return bytes(self.filesystem.cat_file(self.url(path)))
        except OSError as error:
            raise StoreError(f"cannot read {self.url(path)}: {error.strerror or error}") from error

    def read(self, path: str, columns: Sequence[str] | None = None) -> pa.Table:
        data = self.read_bytes(path)
        if not parquet.is_intact(data):
            raise StoreError(f"{self.url(path)} is damaged: run `pplflow store verify`")
        return parquet.decode(data, columns)

    def write(self, path: str, tables: Iterable[pa.Table]) -> None:
        self.write_bytes(path, parquet.encode(SCHEMAS[path.partition("/")[0]], tables))

    def write_rows(self, path: str, rows: Sequence[dict[str, Any]]) -> None:
        self.write(path, [pa.Table.from_pylist(rows, SCHEMAS[path.partition("/")[0]])])

    def write_bytes(self, path: str, data: bytes) -> None:
        if self.dry_run:
            return
        try:
            if is_url(self.location):
                self.filesystem.pipe_file(self.url(path), data)
            else:
                _publish(data, Path(self.url(path)), Path(self.url("staging")))
        except OSError as error:
            raise StoreError(f"cannot write {self.url(path)}: {error.strerror or error}") from error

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
    def lock(self, name: str) -> Iterator[None]:
        """Wait for other holders of `name`. At a URL, that means those on this host only."""
        if is_url(self.location):
            folder = cache_folder() / key_of(self.location)
        else:
            folder = Path(self.url("locks"))
        lock = FileLock(folder / name)
        try:
            lock.acquire()
        except OSError as error:
            raise StoreError(f"cannot lock {folder / name}: {error.strerror or error}") from error
        try:
            yield
        finally:
            lock.release()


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
