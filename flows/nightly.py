"""The `nightly` flow: score what is new, judge it, write the report and tell people."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.events import emit_event
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed, State
from prefect.task_runners import ThreadPoolTaskRunner

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.loading import load_config
from pplflow.config.suite import Config
from pplflow.flows.display import plain_name, publish_table, slug
from pplflow.flows.evaluation import TASK_THREADS, score_and_publish
from pplflow.flows.night import Night, stale_series
from pplflow.flows.pipeline import logging_to_prefect
from pplflow.storage.keys import key_of
from pplflow.storage.store import Store
from pplflow.tasks.discovery import without_empty_globs

log = logging.getLogger(__name__)


def _run_name() -> str:
    suite = deployment.name or Path(flow_run.parameters["config"]).stem
    return plain_name(f"{suite}, night of {flow_run.scheduled_start_time:%Y-%m-%d %H:%M %Z}")


@flow(
    name="nightly",
    flow_run_name=_run_name,
    task_runner=ThreadPoolTaskRunner(max_workers=TASK_THREADS),  # type: ignore[arg-type]
    persist_result=False,
)
def nightly(config: str | Path) -> State[Any]:
    """Score the checkpoints that the store lacks, and fail if anything needs a person.

    Args:
        config: the path of a YAML file.
    """
    night, file = Night(), Path(config).expanduser().absolute()
    suite, report = deployment.name or file.stem, None
    with logging_to_prefect():
        with _noting_failure(night):
            settings = load_config(file)
            suite, report = settings.suite, report_path(file, settings)
            # Nights that overlap would each load a model on the same device.
            with Store.create(settings.store).lock(f"nightly-{key_of(suite)}"):
                with _noting_failure(night):
                    _score(settings, night)
        _announce(night, suite, report)
    if night.needs_attention:
        # Named as any other failure is, so that the team's existing alerts catch it.
        return Failed(message=night.summary)
    return Completed(message=night.summary, name="Unjudged" if night.unjudged else "Completed")


def report_path(file: Path, config: Config) -> Path:
    name = Path(config.report).expanduser() if config.report else f"{slug(config.suite)}.html"
    return Path(os.path.normpath(file.parent / name))


def _score(config: Config, night: Night) -> None:
    if not config.series:
        raise InputError("no checkpoints to score: give `series` in the config")
    found, errors = without_empty_globs(config)
    night.errors += errors
    if found.series:
        night.standings = score_and_publish(found, strict=False)
        night.stale += stale_series(night.standings)


def _announce(night: Night, suite: str, report: Path | None) -> None:
    findings = [{"status": kind, "finding": sentence} for kind, sentence in night.findings]
    findings += [
        {"status": "pending", "finding": f"{standing.name}: {standing.waiting}"}
        for standing in night.standings
        if standing.waiting
    ]
    rows = findings or [{"status": "ok", "finding": night.summary}]
    publish_table(f"Verdict: {night.outcome}", rows)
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
