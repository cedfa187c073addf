"""Which files a store has, and which of them its commits rely on."""

import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from pplflow.storage.history import Commit
from pplflow.storage.layout import PIECE_TOKENS, TABLE_DEPTHS, score_file, table_file
from pplflow.storage.store import Entry, LockedError, Store, StoreError

START_LOCK = "start"  # no job starts while this is held
_OUR_NAME = re.compile(r"\w+(/[0-9a-f]{32}){1,2}(-\d+)?(-[0-9a-f]{8})?\.parquet")


def table_files(store: Store, table: str) -> dict[str, Entry]:
    """All that the table's view reads."""
    folders = sorted(store.files_in(table)) if TABLE_DEPTHS[table] == 2 else [table]
    return {
        path: entry
        for folder in folders
        for path, entry in store.listing(folder).items()
        if path.endswith(".parquet")
    }


def is_ours(path: str) -> bool:
    """Whether a run wrote this file. Seeds and strangers' files have other names."""
    return _OUR_NAME.fullmatch(path) is not None


@dataclass(frozen=True)
class Needs:
    """A commit's files, as far as they can be traced: one that is gone hides those it names."""

    shared: set[str]  # sums, labels, texts, tokens, the vocabulary
    scores: set[str]


class Tracer:
    """Follows commits to their files, and reads each shard once for all of them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._text_file = cache(self._read_text_file)
        self._parts = cache(self._read_parts)

    def needs(self, commit: Commit) -> Needs:
        evaluation = commit.evaluation
        sums = table_file("sums", evaluation.content)
        needs = Needs({sums, table_file("vocabularies", evaluation.tokenizer)}, set())
        for labels, tokens in self._distinct(sums, "label_shard", "token_shard"):
            needs.shared.update([table_file("labels", labels), table_file("tokens", tokens)])
            needs.shared.update(self._text_file(labels))
            needs.scores.update(
                score_file(evaluation.scorer, tokens, n) for n in self._parts(tokens)
            )
        return needs

    def _read_text_file(self, labels: str) -> list[str]:
        keys = self._distinct(table_file("labels", labels), "text_shard")
        return [table_file("texts", key) for (key,) in keys]

    def _read_parts(self, tokens: str) -> set[int]:
        starts = self._distinct(table_file("tokens", tokens), "start")
        return {start // PIECE_TOKENS for (start,) in starts}

    def _distinct(self, path: str, *columns: str) -> list[tuple[Any, ...]]:
        if not self._store.exists(path):
            return []
        rows = self._store.read(path, columns).group_by(columns, use_threads=False).aggregate([])
        return list(zip(*rows.select(columns).to_pydict().values(), strict=True))


@contextmanager
def running(store: Store) -> Iterator[None]:
    """Tell `prune` that files which no commit names yet may be in use."""
    name = f"run-{uuid.uuid4().hex}"
    try:
        with ExitStack() as stack:
            with store.lock(START_LOCK):
                stack.enter_context(store.lock(name))
            yield
    finally:
        with suppress(StoreError):
            store.delete([f"locks/{name}"])


def held_locks(store: Store) -> set[str]:
    held = set()
    for path in store.files_in("locks"):
        name = path.removeprefix("locks/")
        try:
            with store.lock(name, wait=False):
                pass
        except LockedError:
            held.add(name)
    return held
