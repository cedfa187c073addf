"""Find a store's damaged and missing files. Set the damaged ones aside, and restore what we can."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pplflow.config.errors import InputError
from pplflow.storage import layout, parquet
from pplflow.storage.history import History
from pplflow.storage.inventory import Tracer, is_ours, table_files
from pplflow.storage.store import Store, StoreError

_READERS = 8


@dataclass(frozen=True)
class Fault:
    path: str
    problem: str  # "damaged" or "missing"
    outcome: str
    checkpoints: tuple[str, ...] = ()  # those that now lack the file


def verify(location: str) -> tuple[int, list[Fault]]:
    """How many files were checked, and what was wrong. Only a faulty file is ever touched."""
    store = Store(layout.absolute_location(location))
    faults = {fault.path: fault for fault in _mend_marker(store)}
    paths = [path for table in layout.TABLE_DEPTHS for path in table_files(store, table)]
    with ThreadPoolExecutor(_READERS) as threads:
        for path, damaged in zip(
            paths, threads.map(partial(_is_damaged, store), paths), strict=True
        ):
            if damaged:
                faults[path] = _set_aside(store, path)
    for table in layout.COPIED_TABLES:
        for fault in _restore_from_copies(store, table):
            faults[fault.path] = replace(fault, problem=faults.get(fault.path, fault).problem)
    for table in layout.TABLE_DEPTHS:
        if (seed := layout.seed_file(table)) not in paths or seed in faults:
            store.write(seed, [])
            faults[seed] = Fault(seed, "damaged" if seed in faults else "missing", "restored")
    for path, checkpoints in _missing(store).items():
        fault = faults.get(path) or Fault(path, "missing", "")
        faults[path] = Fault(path, fault.problem, fault.outcome, tuple(sorted(checkpoints)))
    return len(paths), list(faults.values())


def _mend_marker(store: Store) -> Iterator[Fault]:
    try:
        Store.open(store.location)
    except layout.MarkerError:
        if not store.exists(layout.seed_file("evaluations")):
            raise
        yield Fault(
            layout.MARKER, "damaged" if store.exists(layout.MARKER) else "missing", "restored"
        )
        store.write_bytes(layout.MARKER, layout.marker())
    require_store(store)


def require_store(store: Store) -> None:
    if not store.exists(layout.MARKER):
        raise InputError(f"there is no store at {store.location}: name one with --store")


def _is_damaged(store: Store, path: str) -> bool:
    try:
        return not parquet.is_intact(store.read_bytes(path))
    except StoreError:
        if store.exists(path):
            raise
        return False  # pruned since it was listed


def _set_aside(store: Store, path: str) -> Fault:
    aside = f"damaged/{path}.{int(time.time())}"
    try:
        store.write_bytes(aside, store.read_bytes(path))
        store.delete([path])
    except StoreError as error:
        raise StoreError(f"{store.url(path)} is damaged, and was left there: {error}") from error
    return Fault(path, "damaged", "set aside")


def _restore_from_copies(store: Store, table: str) -> Iterator[Fault]:
    # Copies are written second, so listing them first never takes a commit in progress for a loss.
    copies = {path for path in store.files_in(f"copies/{table}") if path.endswith(".copy")}
    originals = set(filter(is_ours, store.files_in(table)))
    for copy in sorted(copies):
        path = copy.removeprefix("copies/").removesuffix(".copy")
        if not parquet.is_intact(data := store.read_bytes(copy)):
            copies.remove(copy)
            if path not in originals:
                yield _set_aside(store, copy)
        elif path not in originals:
            store.write_bytes(path, data)
            yield Fault(path, "missing", "restored")
    with suppress(StoreError):  # a read-only store is sound without them
        for path in originals:
            if layout.copy_of(path) not in copies:
                store.write_bytes(layout.copy_of(path), store.read_bytes(path))


def _missing(store: Store) -> dict[str, set[str]]:
    """Each file that a commit needs and the store lacks, with the checkpoints that need it."""
    history, tracer = History(store), Tracer(store)
    present = {path for table in layout.TABLE_DEPTHS for path in table_files(store, table)}
    commits = list(history.commits)
    history.refresh()  # for a prune that ran during the listing
    missing = defaultdict(set)
    for commit in commits:
        needs = tracer.needs(commit)
        scores = set() if commit.name in history.pruned else needs.scores
        for path in (needs.shared | scores) - present:
            missing[path].add(commit.evaluation.checkpoint)
    return missing
