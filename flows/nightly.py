"""The `nightly` flow: score what is new, judge it, write the report and tell people."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas import State
from prefect.events import emit_event
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from pplflow.analysis.check import SeriesCheck
from pplflow.analysis.recording import record_verdicts
from pplflow.analysis.report import write_report
from pplflow.config.errors import InputError, PplflowError
from pplflow.config.loading import load_config
from pplflow.config.suite import Config
from pplflow.flows.display import publish_table, run_log, slug
from pplflow.flows.evaluation import TASK_THREADS, score_and_publish
from pplflow.flows.night import ALARMS, Night
from pplflow.storage.keys import key_of
from pplflow.storage.store import Store
from pplflow.tasks.discovery import without_empty_globs
from pplflow.tasks.judging import check_suite
from pplflow.tasks.stages import plain_name, stage

log = logging.getLogger(__name__)


def _run_name() -> str:
    suite = deployment.name or Path(flow_run.parameters["config"]).stem
    return plain_name(f"{suite}, night of {flow_run.scheduled_start_time:%Y-%m-%d %H:%M %Z}")


@flow(
    name="nightly",
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=TASK_THREADS),
    persist_result=False,
)
def nightly(config: str | Path) -> State[Any]:
    """Score the checkpoints that the store lacks, and fail if anything needs a person.

    Args:
        config: the path of a YAML file.
    """
    night, file = Night(), Path(config).expanduser().absolute()
    suite, report = deployment.name or file.stem, None
    with run_log():
        with _noting_failure(night):
            settings = load_config(file)
            suite, report = settings.suite, report_path(file, settings)
            _work(night, settings, report)
        _announce(night, suite, report)
    if night.outcome in ALARMS:
        # Named as any other failure is, so that a team's existing alerts catch it.
        return Failed(message=night.summary)
    name = "Completed" if night.outcome == "ok" else night.outcome.capitalize()
    return Completed(message=night.summary, name=name)


def report_path(file: Path, config: Config) -> Path:
    name = Path(config.report).expanduser() if config.report else f"{slug(config.suite)}.html"
    return Path(os.path.normpath(file.parent / name))


def _work(night: Night, config: Config, report: Path) -> None:
    with ExitStack() as held:
        with _noting_failure(night):
            store = Store.create(config.store)
            # Nights that overlap would each load a model on the same device.
            held.enter_context(store.lock(f"nightly-{key_of(config.suite)}"))
            night.checks = judge(_score(night, config))
            record_verdicts(store, night.checks)
        checks = night.checks_to_report(config.suite)
        write_report(config.store, report, checks=checks, pending=night.pending)


def _score(night: Night, config: Config) -> Config:
    """Return the config with the series that can be judged: named ones, and those on disk."""
    if not config.series:
        raise InputError("no checkpoints to score: give `series` in the config")
    found, errors = without_empty_globs(config)
    night.errors += errors
    if found.series:
        with _noting_failure(night):
            night.standings = score_and_publish(found, strict=False)
    named = [series for series in config.series if series.name]
    return config.model_copy(update={"series": [*named, *found.series]})


@stage("check")
def judge(config: Config) -> list[SeriesCheck]:
    return check_suite(config) if config.series else []


def _announce(night: Night, suite: str, report: Path | None) -> None:
    rows = [
        *night.findings,
        *(("pending", f"{name}: {reason}") for name, reason in night.pending),
        *(("note", f"{check.series}: {note}") for check in night.checks for note in check.notes),
    ]
    table = [{"status": status, "finding": finding} for status, finding in rows]
    publish_table(f"Verdict: {night.outcome}", table)
    emit_event(
        f"pplflow.nightly.{night.outcome}",
        resource={
            "prefect.resource.id": f"pplflow.suite.{slug(suite)}",
            "prefect.resource.name": plain_name(suite),
        },
        payload={
            "suite": suite,
            "outcome": night.outcome,
            "summary": night.summary,
            "report": report and str(report),
            **night.counts,
        },
    )


@contextmanager
def _noting_failure(night: Night) -> Iterator[None]:
    """A bad night is the one on which the later stages matter most."""
    try:
        yield
    except PplflowError as error:
        night.errors.append(str(error))
    except Exception as error:
        log.exception("a stage failed")
        night.errors.append(f"unexpected {type(error).__name__}: see the run's log")
