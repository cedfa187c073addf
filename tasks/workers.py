"""Long-lived worker processes, one per device, lent out for one call at a time."""

import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from multiprocessing.connection import Connection
from queue import LifoQueue
from typing import Any, TypeVar

from pplflow.config.errors import PplflowError
from pplflow.config.suite import ScoringConfig
from pplflow.tasks.children import start_child

Result = TypeVar("Result")
Progress = Callable[[int], None]

_ATTEMPTS = 3
_open_workers: ContextVar["Workers | None"] = ContextVar("workers", default=None)
log = logging.getLogger(__name__)


class Workers:
    """Runs `function(host, *arguments)` in an idle worker. None starts before it is needed."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.width = len(devices)
        self._all = [_Worker(device, _environment(devices)) for device in devices]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in reversed(self._all):
            self._idle.put(worker)

    def warm_up(self) -> None:
        """Let the workers import torch while the caller does something else."""
        for worker in self._all:
            worker.start()

    def call(
        self, function: Callable[..., Result], *arguments: Any, on_progress: Progress | None = None
    ) -> Result:
        worker = self._idle.get()
        try:
            for _ in range(_ATTEMPTS):
                try:
                    failed, value = worker.exchange((function, arguments), on_progress)
                except (EOFError, ConnectionError):
                    death = f"the worker on {worker.device} died (status {worker.discard()})"
                    worker.start()
                    log.warning("%s, and was replaced", death)
                    continue
                if failed:
                    raise value
                return value  # type: ignore[no-any-return]
            raise PplflowError(f"{death} {_ATTEMPTS} times running; is there enough memory?")
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()


@contextmanager
def open_workers(scoring: ScoringConfig) -> Iterator[Workers]:
    """The workers that an enclosing call has opened, else new ones that end with the block."""
    if (workers := _open_workers.get()) is not None:
        yield workers
        return
    with closing(Workers(scoring.devices)) as workers, sharing(workers):
        yield workers


@contextmanager
def sharing(workers: Workers) -> Iterator[None]:
    """Flows called within the block use these workers."""
    token = _open_workers.set(workers)
    try:
        yield
    finally:
        _open_workers.reset(token)


class _Worker:
    def __init__(self, device: str, environment: dict[str, str]) -> None:
        self.device = device
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise PplflowError("the run was stopped")
            if self._process is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    self._process = start_child(
                        "pplflow.tasks.worker_process",
                        theirs.fileno(),
                        self.device,
                        environment=self._environment,
                    )
                self._connection = Connection(ours.detach())

    def exchange(self, request: object, on_progress: Progress | None) -> tuple[bool, Any]:
        self.start()
        self._connection.send(request)
        while True:
            match self._connection.recv():
                case "progress", tokens:
                    if on_progress:
                        on_progress(tokens)
                case "log", (level, message):
                    log.log(level, "%s", message)
                case outcome, value:
                    return outcome == "error", value

    def discard(self) -> int | None:
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def close(self) -> None:
        self._closed = True
        self.discard()


def _environment(devices: Sequence[str]) -> dict[str, str]:
    """Workers that share the CPU share its cores: torch's threads crawl when they compete."""
    on_cpu = sum(device == "cpu" for device in devices)
    if on_cpu < 2 or "OMP_NUM_THREADS" in os.environ:
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"OMP_NUM_THREADS": str(max(1, (cores or 1) // on_cpu))}
