"""Identify a checkpoint by its files' content, reading each file only when it has changed."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from pplflow.config.errors import PplflowError
from pplflow.storage.keys import key_of
from pplflow.storage.store import Store

Signatures = dict[Path, tuple[int, ...]]

_WEIGHTS = (".safetensors", ".bin")


class CheckpointChangedError(PplflowError):
    """Its files were overwritten or deleted under us. The next run looks again."""

    def __init__(self, message: str = "its files changed while it was being read") -> None:
        super().__init__(message)


def fingerprint(store: Store | None, files: Sequence[Path]) -> str:
    try:
        return key_of([(file.name, _file_hash(store, file)) for file in files])
    except FileNotFoundError:
        raise CheckpointChangedError from None


def signatures(files: Iterable[Path]) -> Signatures:
    """What changes when a file is written to or replaced. A deleted one is left out."""
    found = {}
    for file in files:
        with suppress(FileNotFoundError):
            found[file] = _signature(file.stat())
    return found


def folder_signatures(location: str) -> Signatures:
    """Those of a folder's weights and settings. Its logs may change at any time."""
    try:
        files = [file for file in Path(location).iterdir() if file.suffix in (*_WEIGHTS, ".json")]
        return signatures(files)
    except OSError:
        return {}


@contextmanager
def reading(store: Store | None, files: Sequence[Path], expected: str) -> Iterator[None]:
    """What the block reads from `files` has the `expected` fingerprint, or else it fails."""
    before = signatures(files)
    if fingerprint(store, files) != expected:
        raise CheckpointChangedError
    try:
        yield
    finally:
        if signatures(files) != before:
            raise CheckpointChangedError


def were_half_replaced(before: Signatures) -> bool:
    """Whether some weight files were replaced since, and others beside them were not.

    Then they may have been read in the middle of a save, and be parts of two models.
    """
    kept: dict[Path, set[bool]] = {}
    for file, now in signatures(file for file in before if file.suffix in _WEIGHTS).items():
        kept.setdefault(file.parent, set()).add(now[:-1] == before[file][:-1])  # less the ctime
    return {True, False} in kept.values()


def _file_hash(store: Store | None, file: Path) -> str:
    signature = _signature(file.stat())

    def read() -> str:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, xxhash.xxh3_128)
        if _signature(file.stat()) != signature:
            raise CheckpointChangedError
        return digest.hexdigest()

    return store.remembered(key_of("file", str(file), signature), read) if store else read()


def _signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class HeldFiles:
    """Keeps a loaded model's files open, to tell deletion from overwriting.

    Weights may stay mapped from disk. Deleting or replacing the file then does no harm, but
    writing into it changes the model in memory.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        with ExitStack() as stack:
            try:
                self._streams = [stack.enter_context(file.open("rb")) for file in files]
            except FileNotFoundError:
                raise CheckpointChangedError from None
            self._first = [os.fstat(stream.fileno()) for stream in self._streams]
            self.close = stack.pop_all().close

    def were_overwritten(self) -> bool:
        for stream, first in zip(self._streams, self._first, strict=True):
            try:
                now = os.fstat(stream.fileno())
            except OSError:  # a network file system may drop a deleted file altogether
                return True
            relinked = now.st_nlink != first.st_nlink  # moves the ctime, and no byte
            if (now.st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns) or (
                now.st_ctime_ns != first.st_ctime_ns and not relinked
            ):
                return True
        return False
