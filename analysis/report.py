"""The morning report: one HTML file that works offline."""

import os
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from pplflow.analysis.check import SeriesCheck, Status, check_store, exit_status
from pplflow.analysis.lineage import Checkpoint
from pplflow.analysis.queries import run_query
from pplflow.analysis.report_charts import chart_data, latest_checkpoints
from pplflow.analysis.report_passages import exhibits, shade
from pplflow.analysis.scored import readable_store
from pplflow.analysis.wording import change_text, level_text
from pplflow.config.errors import InputError, PplflowError

# Control characters, and the direction overrides that would turn a sentence's figures around.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def write_report(
    store: str,
    output: Path,
    *,
    checks: Sequence[SeriesCheck] | None = None,
    pending: Sequence[tuple[str, str]] = (),
) -> None:
    """`pending` names the checkpoints that are yet to be scored, each with the reason."""
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a file: name one, such as {output / 'report.html'}")
    checks = check_store(store) if checks is None else checks
    _replace(output.resolve(), _page(store, checks, pending))


def attempted(store: str, suite: str) -> set[tuple[str, int | None, str]]:
    """The series, step and folder name of each checkpoint that was scored, or failed.

    Not the whole path: a run may have moved since, or be mounted elsewhere on this host.
    """
    with readable_store(store) as connection:
        rows = run_query(connection, "report_attempts", suite=suite)
    return {(row["series"], row["step"], Path(row["source"]).name) for row in rows}


def _page(store: str, checks: Sequence[SeriesCheck], pending: Sequence[tuple[str, str]]) -> str:
    checks = _worst_first(checks)
    environment = Environment(
        loader=PackageLoader("pplflow.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"change": change_text, "level": level_text, "shade": shade}
    return environment.get_template("report.html").render(
        checks=checks,
        charts=[chart_data(check) for check in checks],
        latest=[latest_checkpoints(check.history) for check in checks],
        exhibits=[exhibits(store, check) for check in checks],
        scored=len({c.name for check in checks for c in check.history.checkpoints}),
        pending=pending,
        failures=_failures(store, checks),
        written_at=datetime.now(UTC),
        plotly=Markup(get_plotlyjs()),
        nonce=secrets.token_hex(),
    )


def _failures(store: str, checks: Sequence[SeriesCheck]) -> list[tuple[str, str]]:
    """The latest first. One that a rollback abandoned will never be scored, and does not count."""
    scored = {(check.series, check.suite): check.history.checkpoints for check in checks}
    with readable_store(store) as connection:
        rows = run_query(connection, "failed_checkpoints", series=None)
    errors = {}
    for row in sorted(rows, key=lambda row: row["failed_at"], reverse=True):
        failed = Checkpoint(row["checkpoint"], row["step"], row["written_at"], row["failed_at"])
        others = scored.get((row["series"], row["suite"]))
        if others is not None and not any(other.undoes(failed) for other in others):
            errors[failed.name] = row["error"]
    return list(errors.items())


def _worst_first(checks: Sequence[SeriesCheck]) -> list[SeriesCheck]:
    """The first one gives the page its verdict, which agrees with the exit status of `check`."""
    overall = exit_status(checks)
    statuses = get_args(Status)
    return sorted(checks, key=lambda c: (c.exit_status != overall, statuses.index(c.status)))


def _printable(value: Any) -> Any:
    return _UNPRINTABLE.sub("\ufffd", value) if type(value) is str else value


def _replace(target: Path, page: str) -> None:
    """Whoever opens the file meanwhile gets the old report or the new one, never half."""
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(page, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PplflowError(f"cannot write the report {target}: {error.strerror}") from error
