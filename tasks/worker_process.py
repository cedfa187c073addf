"""The program that a worker runs: answer calls until the parent leaves."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection

from pplflow.config.errors import PplflowError
from pplflow.tasks.children import when_parent_leaves
from pplflow.tasks.host import Host


class _Relay(logging.Handler):
    def __init__(self, send: Callable[[str, object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", (record.levelno, record.getMessage()))


def serve(connection: Connection, device: str) -> None:
    sending = threading.Lock()

    def send(kind: str, value: object) -> None:
        with sending:
            connection.send((kind, value))

    logger = logging.getLogger("pplflow")
    logger.setLevel(logging.INFO)
    logger.addHandler(_Relay(send))
    logger.propagate = False
    host = Host(device, on_progress=lambda tokens: send("progress", tokens))
    import_module("pplflow.scoring.loading")  # while the parent is still busy starting Prefect
    while True:
        function, arguments = connection.recv()
        try:
            send("result", function(host, *arguments))
        except PplflowError as error:
            send("error", error)
        except Exception as error:
            # As plain text: unpickling torch's exceptions would import torch in the parent.
            failure = PplflowError(f"{type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            send("crash", failure)


if __name__ == "__main__":
    when_parent_leaves(lambda: os._exit(0))
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2])
    except (EOFError, ConnectionError):
        os._exit(0)
