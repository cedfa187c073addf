"""Locks between the processes that write one store. A killed holder never keeps one."""

import random
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from pplflow.config.errors import PplflowError

if TYPE_CHECKING:
    from pplflow.storage.store import Store

Release = Callable[[], None]

TICKET_SECONDS = 60


def lock_file(path: str) -> Release | None:
    """Take the operating system's lock on a file, or return None if someone has it."""
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock.release


def lock_by_ticket(store: "Store", folder: str) -> Release | None:
    """The same on an object store: put a ticket in `folder`, then look for anyone else's.

    Of two rivals, at least one sees the other. A ticket that is not renewed lapses, by the
    server's clock.
    """
    ticket = f"{folder}/{uuid.uuid4().hex}"
    store.write_bytes(ticket, b"")
    tickets = store.listing(folder)
    now = tickets.pop(ticket).modified
    if any(now - rival.modified < TICKET_SECONDS for rival in tickets.values()):
        store.delete([ticket])
        return None
    store.delete(tickets)
    released = threading.Event()

    def renew() -> None:
        while not released.wait(TICKET_SECONDS / 6):
            with suppress(PplflowError):
                store.write_bytes(ticket, b"")

    def release() -> None:
        released.set()
        renewer.join()
        with suppress(PplflowError):
            store.delete([ticket])

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    return release


def keep_trying(attempt: Callable[[], Release | None]) -> Release:
    pause = 0.02
    while (release := attempt()) is None:
        time.sleep(random.uniform(0, pause))  # at random, so that two rivals fall out of step
        pause = min(2 * pause, 2)
    return release
