"""Prefect's temporary server, for a run with no server configured.

Left to itself, Prefect would start it only after its own slow import, migrate a database shared
with every other run, and leave it running after a `kill -9`.
"""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from pplflow.config.locations import cache_folder
from pplflow.tasks.children import start_child, when_parent_leaves


@contextmanager
def prefect_server() -> Iterator[None]:
    """Within the block, Prefect talks to the configured server, else to a temporary one."""
    if os.environ.get("PREFECT_API_URL"):
        yield
        return
    server, url = start_server()
    try:
        from prefect.settings import get_current_settings

        if get_current_settings().api.url:  # from a profile or a settings file
            stop_server(server)
            yield
        else:
            with talking_to(url):
                yield
    finally:
        stop_server(server)


def start_server() -> tuple[subprocess.Popen[bytes], str]:
    """Return at once. The socket listens from the start, so early requests simply wait."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        return start_child(__name__, listener.fileno(), environment={}), url


def stop_server(server: subprocess.Popen[bytes]) -> None:
    if server.returncode is None:
        server.communicate()


@contextmanager
def talking_to(url: str) -> Iterator[None]:
    """Nobody sees a temporary server's logs and events, so none are sent: that costs CPU."""
    from prefect.events.clients import NullEventsClient
    from prefect.events.worker import EventsWorker
    from prefect.settings import temporary_settings

    bypass_proxy()
    EventsWorker.set_client_override(NullEventsClient)
    try:
        with temporary_settings(
            {"api.url": url, "api.request_timeout": 300, "logging.to_api.enabled": False}
        ):
            yield
    finally:
        EventsWorker.set_client_override(None)


def bypass_proxy() -> None:
    """A proxy for the Hub must not be asked for this machine."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if {"*", "127.0.0.1"}.isdisjoint(exempt.split(",")):
        os.environ["no_proxy"] = f"{exempt},127.0.0.1".removeprefix(",")


def _serve(descriptor: int) -> None:
    # In memory if possible: a full disk should be reported by the store, in one line.
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    folder = tempfile.mkdtemp(prefix="pplflow-prefect-", dir=memory)

    def leave() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    when_parent_leaves(leave)
    database = Path(folder, "prefect.db")
    os.environ.update(
        PREFECT_HOME=folder,
        PREFECT_SERVER_DATABASE_CONNECTION_URL=f"sqlite+aiosqlite:///{database}",
        PREFECT_SERVER_REGISTER_BLOCKS_ON_START="false",
        PREFECT_SERVER_UI_ENABLED="false",
    )
    import uvicorn
    from prefect.server.api.server import create_app

    _create_database(database)
    app = create_app(ephemeral=True, final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    server.run([socket.socket(fileno=descriptor)])


def _create_database(database: Path) -> None:
    """Migrating an empty database takes seconds, so the result is kept for the next run."""
    from prefect.server.database import provide_database_interface

    blank = cache_folder() / f"prefect-{version('prefect')}.db"
    if blank.exists():
        shutil.copyfile(blank, database)
        return
    asyncio.run(provide_database_interface().create_db())
    draft = blank.with_suffix(f".{os.getpid()}")
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(database)) as migrated:
        blank.parent.mkdir(parents=True, exist_ok=True)
        migrated.execute("VACUUM INTO ?", [str(draft)])
        draft.replace(blank)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
