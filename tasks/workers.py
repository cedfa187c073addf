"""Long-lived worker processes, one per device, lent out for one call at a time."""

import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, LifoQueue
from typing import Any, TypeVar

from pplflow.config.errors import PplflowError
from pplflow.config.suite import ScoringConfig
from pplflow.tasks.children import start_child

Result = TypeVar("Result")
Progress = Callable[[int], None]

POLL_SECONDS = 0.1  # how soon a waiting thread sees that it should stop
_ATTEMPTS = 3
_open_workers: ContextVar["Workers | None"] = ContextVar("workers", default=None)
log = logging.getLogger(__name__)


class WorkersError(PplflowError):
    """The workers were stopped or are out of reach, which is no checkpoint's fault."""


class _DiedError(Exception):
    pass


class Workers:
    """Runs `function(host, *arguments)` in an idle worker. None starts before it is needed."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.width = len(devices)
        self._all = [_Worker(device, _environment(devices)) for device in devices]
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in reversed(self._all):
            self._idle.put(worker)
        self._closed = False

    def scoring_width(self) -> int:
        """How many shards can be scored at once."""
        return self.width

    def warm_up(self) -> None:
        """Let the workers import torch while the caller does something else."""
        for worker in self._all:
            worker.start()

    def call(
        self,
        function: Callable[..., Result],
        *arguments: Any,
        on_progress: Progress | None = None,
        stop: threading.Event | None = None,
    ) -> Result:
        """A worker that dies is replaced, and the call made again. `stop` abandons the call."""
        check = partial(self._raise_if_stopped, stop)
        worker = self._borrow(check)
        try:
            for attempt in range(1, _ATTEMPTS + 1):
                try:
                    return worker.exchange((function, arguments), on_progress, check)  # type: ignore[no-any-return]
                except _DiedError as error:
                    check()
                    death = str(error)
                    if attempt < _ATTEMPTS:
                        log.warning("%s, and was replaced", death)
            raise PplflowError(f"{death} {_ATTEMPTS} times running; is there enough memory?")
        finally:
            self._idle.put(worker)

    def map(self, function: Callable[..., Result], calls: Iterable[Sequence[Any]]) -> list[Result]:
        """Make the calls side by side. An error or an interrupt stops them all."""
        stop = threading.Event()
        with ThreadPoolExecutor(self.width) as threads:
            try:
                return list(threads.map(lambda each: self.call(function, *each, stop=stop), calls))
            finally:
                stop.set()

    def close(self) -> None:
        self._closed = True
        for worker in self._all:
            worker.close()

    def _borrow(self, check: Callable[[], None]) -> "_Worker":
        while True:
            check()
            with suppress(Empty):
                return self._idle.get(timeout=POLL_SECONDS)

    def _raise_if_stopped(self, stop: threading.Event | None) -> None:
        if self._closed or (stop and stop.is_set()):
            raise WorkersError("the run was stopped")


@contextmanager
def open_workers(scoring: ScoringConfig) -> Iterator[Workers]:
    """The workers that an enclosing call has opened, else new ones that end with the block."""
    if (workers := _open_workers.get()) is not None:
        yield workers
        return
    if scoring.cluster:
        from pplflow.tasks.cluster import Cluster

        workers = Cluster(scoring.cluster, scoring.devices[0])
    else:
        workers = Workers(scoring.devices)
    with closing(workers), sharing(workers):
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
                raise WorkersError("the run was stopped")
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

    def exchange(
        self, request: object, on_progress: Progress | None, check: Callable[[], None]
    ) -> Any:
        self.start()
        try:
            with self._noticing_death():
                self._connection.send(request)
            outcome, value = self._reply(on_progress, check)
        except BaseException:
            self.discard()  # or the next call would get this one's reply
            raise
        if outcome == "crash":
            self.discard()  # after a CUDA error, every later call in that process would fail
        if outcome != "result":
            raise value
        return value

    def _reply(self, on_progress: Progress | None, check: Callable[[], None]) -> tuple[str, Any]:
        while True:
            check()
            with self._noticing_death():
                message = self._connection.poll(POLL_SECONDS) and self._connection.recv()
            match message:
                case "progress", tokens:
                    if on_progress:
                        on_progress(tokens)
                case "log", (level, text):
                    log.log(level, "%s", text)
                case outcome, value:
                    return outcome, value

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):  # a message cut short is a plain OSError
            raise _DiedError(
                f"the worker on {self.device} died (status {self.discard()})"
            ) from None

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
