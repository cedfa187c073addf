"""A lasting Prefect server on this machine, with its scheduler and UI, for when none is set up."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pplflow.config.errors import InputError, PplflowError
from pplflow.tasks.children import start_child, when_parent_leaves

HOST = "127.0.0.1"
USUAL_PORT = 4200
_START_SECONDS = 300
_STOP_SECONDS = 10

log = logging.getLogger(__name__)


@contextmanager
def local_server(folder: Path, port: int | None) -> Iterator[str]:
    """Yield the address of a server that keeps its database in `folder`."""
    with ExitStack() as stack:
        try:
            # Blocks, such as a webhook's address, are secrets.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise InputError("this config is being served already: stop that first") from None
        except OSError as error:
            raise PplflowError(f"cannot write {folder}: {error.strerror}") from None
        server = _Server(stack.enter_context(_listen(port)), folder)
        stack.callback(server.stop)
        server.wait_until_up()
        threading.Thread(target=server.keep_alive, daemon=True).start()
        yield server.address


def _listen(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, USUAL_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port} ({reason}): choose another") from None


class _Server:
    """The socket stays ours, so while a server is being replaced, requests simply wait."""

    def __init__(self, listener: socket.socket, folder: Path) -> None:
        self.address = f"http://{HOST}:{listener.getsockname()[1]}"
        self._listener = listener
        self._folder = folder
        self._stopping = False
        self._lock = threading.Lock()
        self._process = self._start()

    def wait_until_up(self) -> None:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TimeoutException):
                httpx.get(f"{self.address}/api/health", timeout=2, trust_env=False)
                return
        raise PplflowError(
            f"Prefect's server did not start. If its database is damaged, delete {self._folder}: "
            "the results are in the store"
        )

    def keep_alive(self) -> None:
        while True:
            status = self._process.wait()
            time.sleep(1)
            with self._lock:
                if self._stopping:
                    return
                log.warning("Prefect's server ended (status %s), and is started again", status)
                self._process.communicate()
                self._process = self._start()

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
        self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes]:
        database = self._folder / "prefect.db"
        settings = {
            "PREFECT_HOME": str(self._folder),
            "PREFECT_API_URL": f"{self.address}/api",
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",  # the UI obeys it too
            "PREFECT_SERVER_UI_API_URL": "/api",  # holds behind an SSH tunnel on any port
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self._folder / "ui"),
            # With these, `--watch` shows why a run failed.
            "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
            "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
            # By default any web page may call the API, and a deployment runs commands.
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": self.address,
        }
        return start_child(__name__, self._listener.fileno(), environment=settings)


def _serve(descriptor: int) -> None:
    def leave() -> None:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_STOP_SECONDS)
        os._exit(1)

    when_parent_leaves(leave)
    import uvicorn
    from prefect.server.api.server import create_app
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    # Nor may a page get in by pointing its own domain at this machine.
    app = TrustedHostMiddleware(create_app(final=True), [HOST, "localhost"])
    settings = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=2)
    uvicorn.Server(settings).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
