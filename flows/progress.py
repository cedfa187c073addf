"""Show how far scoring has come: a bar on a terminal, else log lines."""

import logging
import sys
import threading
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


class Meter:
    """Counts scored tokens, from any thread."""

    def __init__(self, title: str, total: int, bar: Progress) -> None:
        self._title = repr(title)[1:-1]
        self._total = total
        self._done = 0
        self._bar = bar
        self._task = bar.add_task(self._title, total=total, pace="loading")
        self._lock = threading.Lock()
        self._started = self._last_line = time.monotonic()
        self._first: tuple[float, int] | None = None

    def advance(self, tokens: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._done = min(self._done + tokens, self._total)  # a retried shard counts again
            pace = self._pace(now)
            # Later rates start here, which leaves out the time to load the model.
            self._first = self._first or (now, self._done)
            is_over = self._done == self._total
            # The bar may be removed before its next timed redraw.
            self._bar.update(self._task, completed=self._done, pace=pace, refresh=is_over)
            due = is_over or now - self._last_line > _SECONDS_BETWEEN_LINES
            if self._bar.disable and due:
                self._last_line = now
                log.info(
                    "%s: %s of %s tokens, %s",
                    self._title,
                    f"{self._done:,}",
                    f"{self._total:,}",
                    pace,
                )

    def close(self) -> None:
        self._bar.remove_task(self._task)

    def _pace(self, now: float) -> str:
        since, before = self._first or (self._started, 0)
        rate = max(self._done - before, 1) / max(now - since, 1e-3)
        left = timedelta(seconds=round((self._total - self._done) / rate))
        return f"{rate:,.0f} tokens/s, {left} left"


def meter_panel() -> Progress:
    """Shows its meters while it is entered."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[pace]}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )
