"""The `pplflow` command. Each subcommand imports what is heavy only once it runs."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer

from pplflow.cli.check import check
from pplflow.cli.compare import compare
from pplflow.cli.ngram import ngram
from pplflow.cli.report import report
from pplflow.cli.run import run
from pplflow.cli.score import score
from pplflow.cli.serve import serve
from pplflow.cli.sql import sql
from pplflow.cli.store import store_app
from pplflow.cli.terminal import visible
from pplflow.config.errors import PplflowError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, sql, score, compare, check, ngram, report, serve):
    app.command()(command)
app.add_typer(store_app, name="store")

log = logging.getLogger("pplflow")


class _Messages(logging.Handler):
    """Looks up standard error each time, so that a progress bar can keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(level + visible(" ".join(record.getMessage().splitlines())), file=sys.stderr)
        if record.exc_info and log.isEnabledFor(logging.DEBUG):
            print(logging.Formatter().formatException(record.exc_info), file=sys.stderr)


@app.callback()
def options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show Prefect's logs, and tracebacks.")
    ] = False,
) -> None:
    """Score language-model checkpoints on held-out text, and catch regressions."""
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    if not verbose:
        for handler in ("CONSOLE", "DEBUG"):
            os.environ.setdefault(f"PREFECT_LOGGING_HANDLERS_{handler}_LEVEL", "CRITICAL")


def main() -> None:
    log.addHandler(_Messages())
    log.propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # A scheduler's SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except PplflowError as error:
        log.error("%s", error, exc_info=error)
        sys.exit(error.exit_status)
