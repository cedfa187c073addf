"""What a flow run shows in Prefect's UI. The store holds the results, so none of it is vital."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from prefect.artifacts import (
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.logging.handlers import APILogHandler
from rich.markup import escape

from pplflow.tasks.stages import plain_name

log = logging.getLogger(__name__)


def slug(name: str) -> str:
    """For a file or a deployment, whose name cannot hold every character that a suite's can."""
    return re.sub(r"[/%&<>]|\.(?=py$)", "-", plain_name(name))


class _PlainLog(logging.Formatter):
    """`prefect deployment run --watch` prints logs as Rich markup too, and stops at a bad tag."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        return escape("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text))


@contextmanager
def run_log() -> Iterator[None]:
    """Within the block, pplflow's messages join the flow run's log."""
    logger, ours = logging.getLogger("pplflow"), APILogHandler()
    for handler in (ours, *logging.getLogger("prefect.flow_runs").handlers):
        if isinstance(handler, APILogHandler):
            handler.setFormatter(_PlainLog())
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(ours)
    try:
        yield
    finally:
        logger.removeHandler(ours)


def publish_table(title: str, rows: list[dict[str, Any]]) -> None:
    """The UI shows cells as text, but the title as Markdown: keep users' text out of it."""
    with _despite_outage():
        create_table_artifact(rows, description=title)


def progress_bar(title: str) -> Callable[[int, int], None]:
    artifact = None
    with _despite_outage():
        artifact = create_progress_artifact(0, description=title)

    def show(done: int, total: int) -> None:
        if artifact and 100 * done // total != 100 * (done - 1) // total:
            with _despite_outage():
                update_progress_artifact(artifact, 100 * done / total)  # type: ignore[arg-type]

    return show


@contextmanager
def _despite_outage() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        log.warning("Prefect's server did not take an artifact (%s)", type(error).__name__)
