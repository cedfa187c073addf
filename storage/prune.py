"""Delete abandoned work and, when asked, old token losses: mark first, delete after a grace period.

A running job may be about to reuse a file that no commit names. So a scorer's files are touched
only under its lock, and all others only while no job runs.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pplflow.config.locations import is_url
from pplflow.storage.history import Commit, History
from pplflow.storage.inventory import START_LOCK, Tracer, held_locks, is_ours, table_files
from pplflow.storage.keys import key_of
from pplflow.storage.layout import COPIED_TABLES, copy_of, table_file
from pplflow.storage.store import Entry, LockedError, Store, StoreError
from pplflow.storage.verify import require_store

_SHARED_TABLES = ("texts", "labels", "tokens", "vocabularies", "sums")
_LOCK = "prune"
_MARKS = "marks"
_JOB_LOCK = re.compile(r"locks/(run-)?[0-9a-f]{32}")
_SCRATCH_FILE = re.compile(r"staging/[0-9a-f]{32}|memos/[0-9a-f]{32}\.json")
_MEMO_SECONDS = timedelta(days=90).total_seconds()


@dataclass(frozen=True)
class Waste:
    path: str
    size: int
    reason: str
    marked_at: float
    is_due: bool


@dataclass(frozen=True)
class Pruning:
    losses_of: list[Commit]  # those that give up their token losses now
    files: list[Waste]


def prune(
    location: str,
    *,
    grace: timedelta,
    losses_older_than: timedelta | None,
    dry_run: bool,
    announce: Callable[[Pruning], None],
) -> int:
    """Call `announce` before anything changes, and return how many files were deleted."""
    store = Store.open(location)
    require_store(store)
    if dry_run:
        announce(_plan(History(store), grace, losses_older_than))
        return 0
    with store.lock(_LOCK):
        history = History(store)
        pruning = _plan(history, grace, losses_older_than)
        announce(pruning)
        if names := [commit.name for commit in pruning.losses_of]:
            rows = [{"evaluation": name, "pruned_at": datetime.now(UTC)} for name in names]
            store.write_rows(table_file("pruned", key_of(names)), rows)
        deleted = _delete(history, [file.path for file in pruning.files if file.is_due])
        store.note(_MARKS, {f.path: f.marked_at for f in pruning.files if f.path not in deleted})
    return len(deleted)


def _plan(history: History, grace: timedelta, losses_older_than: timedelta | None) -> Pruning:
    store, now = history.store, time.time()
    _require_whole_history(store)
    expiring = [
        commit
        for commit in history.commits
        if losses_older_than is not None
        and commit.name not in history.pruned
        and now - commit.committed_at.timestamp() >= losses_older_than.total_seconds()
    ]
    pruned = history.pruned | {commit.name for commit in expiring}
    marks: dict[str, float] = store.recall(_MARKS) or {}
    # Readers could see these until now, whatever an earlier mark says.
    in_view = {commit.evaluation.scorer for commit in expiring}
    files = []
    for path, (entry, reason) in sorted(_unneeded(history, pruned).items()):
        marked_at = marks.get(path, now)
        if entry.modified > marked_at or _scorer_of(path) in in_view:
            marked_at = now
        is_due = now - marked_at >= grace.total_seconds()
        files.append(Waste(path, entry.size, reason, marked_at, is_due))
    return Pruning(expiring, files)


def _require_whole_history(store: Store) -> None:
    """The files of a commit whose summary went missing would look abandoned."""
    for table in COPIED_TABLES:
        copies = {path for path in store.files_in(f"copies/{table}") if path.endswith(".copy")}
        if not copies <= set(map(copy_of, store.files_in(table))):
            raise StoreError(f"{store.url(table)} has lost a file: run `pplflow store verify`")


def _unneeded(history: History, pruned: set[str]) -> dict[str, tuple[Entry, str]]:
    store, tracer = history.store, Tracer(history.store)
    shared = {p: e for table in _SHARED_TABLES for p, e in table_files(store, table).items()}
    needed: set[str] = set()
    given_up: set[str] = set()
    # A missing file hides which others its commit needs, so all that it might need are kept.
    is_incomplete = False
    untraceable: set[str] = set()
    for commit in history.commits:
        needs = tracer.needs(commit)
        needed |= needs.shared
        (given_up if commit.name in pruned else needed).update(needs.scores)
        if not needs.shared <= shared.keys():
            is_incomplete = True
            if commit.name not in pruned:
                untraceable.add(commit.evaluation.scorer)

    candidates = table_files(store, "scores") | ({} if is_incomplete else shared)
    unneeded = {
        path: (entry, "old token losses" if path in given_up else "abandoned work")
        for path, entry in candidates.items()
        if is_ours(path) and path not in needed and _scorer_of(path) not in untraceable
    }
    scratch = {path: (entry, "abandoned work") for path, entry in store.listing("staging").items()}
    scratch |= {
        path: (entry, "old memos")
        for path, entry in store.listing("memos").items()
        if time.time() - entry.modified > _MEMO_SECONDS
    }
    return unneeded | {path: why for path, why in scratch.items() if _SCRATCH_FILE.fullmatch(path)}


def _delete(history: History, paths: Sequence[str]) -> set[str]:
    """Delete those of the files that no job has taken up since they were found unneeded."""
    store, known = history.store, len(history.commits)
    by_scorer = defaultdict(list)
    for path in paths:
        by_scorer[_scorer_of(path)].append(path)
    shared = by_scorer.pop(None, [])
    deleted: set[str] = set()
    for scorer, own in by_scorer.items():
        with suppress(LockedError), store.lock(str(scorer), wait=False):
            history.refresh()
            if all(commit.evaluation.scorer != scorer for commit in history.commits[known:]):
                store.delete(own)
                deleted.update(own)
                if not is_url(store.location):
                    with suppress(OSError):  # unless it is empty
                        os.rmdir(store.url(f"scores/{scorer}"))  # noqa: PTH106
    with store.lock(START_LOCK):
        if held_locks(store) == {_LOCK, START_LOCK}:
            history.refresh()
            if len(history.commits) == known:
                store.delete(shared)
                deleted.update(shared)
            store.delete([path for path in store.listing("locks") if _JOB_LOCK.fullmatch(path)])
    return deleted


def _scorer_of(path: str) -> str | None:
    return path.split("/")[1] if path.startswith("scores/") else None
