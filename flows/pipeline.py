"""The stages that every flow runs: read, then per checkpoint tokenize, score and commit."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from prefect.futures import PrefectFuture, as_completed, wait
from prefect.logging.handlers import APILogHandler
from prefect.utilities.annotations import opaque

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.suite import Config
from pplflow.flows.progress import metered
from pplflow.storage.commits import TokenShard
from pplflow.storage.history import History
from pplflow.storage.records import record_failure, record_log
from pplflow.storage.store import Store, StoreError
from pplflow.tasks import stages
from pplflow.tasks.discovery import Candidate, discover, reason_to_wait, training_log
from pplflow.tasks.fingerprints import CheckpointChangedError
from pplflow.tasks.host import ScoreJob
from pplflow.tasks.naming import check_series_names, check_suite_name
from pplflow.tasks.planning import Plan, Planner, last_written, require_tokens
from pplflow.tasks.survey import Standing
from pplflow.tasks.workers import Workers, open_workers

log = logging.getLogger(__name__)


def score_suite(
    config: Config, *, strict: bool, on_checkpoint: Callable[[int, int], None]
) -> list[Standing]:
    """Bring the store up to date. One checkpoint's failure does not stop the others.

    With `strict`, a model that was asked for by name and cannot be used is an error at once.
    """
    candidates = discover(config)
    store = Store.create(config.store)
    history = History(store)
    check_series_names(history, candidates)
    corpora = [stages.read_corpus(store, corpus, config.scoring) for corpus in config.corpora]
    for corpus in corpora:
        log.info("%s", corpus.describe())
    check_suite_name(history, config, corpora)

    standings: list[Standing] = []
    with open_workers(config.scoring) as workers:
        planner = Planner(config, history, workers, corpora)
        for candidate in candidates:
            if strict and candidate.is_lone:
                planner.plan(candidate)
        for number, candidate in enumerate(candidates, 1):
            standings.append(_attempt(planner, candidate))
            on_checkpoint(number, len(candidates))
    _record_logs(store, standings)
    return standings


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    logger, handler = logging.getLogger("pplflow"), APILogHandler()
    logger.setLevel(logger.level or logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _attempt(planner: Planner, candidate: Candidate) -> Standing:
    waiting = reason_to_wait(candidate)
    if not waiting:
        try:
            return _evaluate(planner, candidate)
        except StoreError:
            raise
        except CheckpointChangedError as change:
            waiting = str(change)
        except (PplflowError, FileNotFoundError) as error:
            # A checkpoint that was rotated away or is being rewritten has not failed.
            if not (waiting := reason_to_wait(candidate)):
                return _failed(planner, candidate, error)
    log.warning("%s waits for the next run: %s", candidate.name, waiting)
    return Standing(candidate, waiting=waiting)


def _evaluate(planner: Planner, candidate: Candidate) -> Standing:
    plan = planner.plan(candidate)
    if planner.is_done(plan):
        return Standing(candidate, plan.evaluation)
    # A second run waits here, and then finds the work done.
    with planner.store.lock(plan.evaluation.scorer):
        planner.history.refresh()
        plan = planner.plan(candidate)
        if planner.is_done(plan):
            return Standing(candidate, plan.evaluation)
        started_at = datetime.now(UTC)
        shards = _tokenize(planner, plan)
        name = plan.evaluation.checkpoint
        new_tokens = _score(planner.workers, name, planner.missing_scores(plan, shards))
        warnings = stages.commit_evaluation(planner, plan, opaque(shards), new_tokens, started_at)
    for warning in warnings:
        log.warning("%s: %s", name, warning)
    return Standing(candidate, plan.evaluation, is_new=True)


def _tokenize(planner: Planner, plan: Plan) -> list[TokenShard]:
    shards = []
    for corpus in planner.corpora:
        own = planner.stored_tokens(plan, corpus)
        own = own or stages.tokenize_corpus(planner, plan, opaque(corpus))
        require_tokens(corpus, own, plan)
        shards += own
    return shards


def _score(workers: Workers, name: str, jobs: Sequence[ScoreJob]) -> int:
    """Keep one task more in flight than there are workers, so that none waits for Prefect."""
    if not jobs:
        return 0
    scored = 0
    running: list[PrefectFuture[int]] = []
    with metered(name, sum(job.tokens for job in jobs)) as meter:
        try:
            for number, job in enumerate(jobs, 1):
                if len(running) > workers.width:
                    scored += _first_finished(running).result()
                title = f"{name} {number}/{len(jobs)}"
                running.append(
                    stages.score_shard.submit(workers, opaque(job), title, meter.advance)
                )
            while running:
                scored += _first_finished(running).result()
        except PplflowError:
            wait(running)
            raise
    return scored


def _first_finished(running: list[PrefectFuture[int]]) -> PrefectFuture[int]:
    future = next(as_completed(running))
    running.remove(future)
    return future


def _failed(planner: Planner, candidate: Candidate, cause: Exception) -> Standing:
    error = cause if isinstance(cause, PplflowError) else InputError(str(cause))
    log.debug("%s failed", candidate.name, exc_info=error)
    folder = Path(candidate.location)
    record_failure(
        planner.store,
        series=candidate.series,
        checkpoint=candidate.name,
        step=candidate.step,
        suite=planner.config.suite,
        source=candidate.location,
        error=str(error),
        written_at=last_written([folder]) if folder.is_dir() else None,
        failed_at=datetime.now(UTC),
    )
    return Standing(candidate, error=error)


def _record_logs(store: Store, standings: Sequence[Standing]) -> None:
    """A checkpoint's log holds its whole past, so each series needs only its last-written one."""
    scored = [(s.evaluation, s.candidate) for s in standings if s.evaluation]
    by_age = sorted(scored, key=lambda pair: (pair[0].written_at, pair[0].step or 0))
    for series, (evaluation, candidate) in {pair[0].series: pair for pair in by_age}.items():
        record_log(store, series, training_log(candidate), evaluation.written_at)
