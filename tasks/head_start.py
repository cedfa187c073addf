"""Tokenize the beginning of a large corpus while the rest of it is still being read."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from pplflow.config.choices import Kind
from pplflow.config.errors import PplflowError
from pplflow.storage.store import Store
from pplflow.tasks.host import TokenizerSpec
from pplflow.tasks.ingest import OnPart, ShardedCorpus, tokenize_missing
from pplflow.tasks.workers import Workers

Tokenizing = tuple[TokenizerSpec, str]  # with the encoding that it gives one kind of corpus


@contextmanager
def head_start(
    store: Store, workers: Workers, choose: Callable[[ShardedCorpus], Tokenizing]
) -> Iterator[OnPart]:
    """This only saves time: the tokenizing stage does what is left, and meets any error again."""
    parts: SimpleQueue[ShardedCorpus | None] = SimpleQueue()
    over = threading.Event()

    def work() -> None:
        chosen: dict[Kind, Tokenizing] = {}
        with suppress(PplflowError, OSError):
            while (part := parts.get()) and not over.is_set():
                if part.kind not in chosen:
                    chosen[part.kind] = choose(part)
                tokenize_missing(store, workers, part, *chosen[part.kind])

    # A daemon, so that an error or Ctrl-C does not wait for a download.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield parts.put
    finally:
        over.set()
        parts.put(None)
    thread.join()
