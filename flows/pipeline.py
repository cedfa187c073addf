"""The stages that every flow runs: read, then per checkpoint tokenize, score and commit."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing

from pplflow.config.errors import PplflowError
from pplflow.config.suite import Config
from pplflow.flows.dispatch import evaluate_all
from pplflow.storage.history import History
from pplflow.storage.inventory import running
from pplflow.storage.records import record_log
from pplflow.storage.store import Store
from pplflow.tasks import stages
from pplflow.tasks.discovery import Candidate, discover, reason_to_wait, training_log
from pplflow.tasks.head_start import Tokenizing, head_start
from pplflow.tasks.ingest import ShardedCorpus
from pplflow.tasks.naming import check_series_names, check_suite_name
from pplflow.tasks.planning import Planner
from pplflow.tasks.survey import Standing
from pplflow.tasks.workers import Workers, open_workers

log = logging.getLogger(__name__)


def score_suite(
    config: Config, *, strict: bool, on_checkpoint: Callable[[int, int], None]
) -> list[Standing]:
    """Bring the store up to date. One checkpoint's failure does not stop the others.

    With `strict`, a model that was asked for by name and cannot be used is an error at once.
    """
    store = Store.create(config.store)
    with running(store), open_workers(config.scoring) as workers:
        history = History(store)
        candidates = discover(config, {evaluation.source for evaluation in history.evaluations})
        check_series_names(history, candidates)
        corpora = _read_corpora(config, history, workers, candidates)
        for corpus in corpora:
            log.info("%s", corpus.describe())
        check_suite_name(history, config, corpora)

        planner = Planner(config, history, workers, corpora)
        for candidate in candidates:
            if strict and candidate.is_lone:
                planner.plan(candidate)
        settled = {}
        with closing(evaluate_all(planner, candidates)) as outcomes:
            for standing in outcomes:
                settled[standing.candidate] = standing
                on_checkpoint(len(settled), len(candidates))
        standings = [settled[candidate] for candidate in candidates]
        _record_logs(store, standings)
    return standings


def _read_corpora(
    config: Config, history: History, workers: Workers, candidates: Sequence[Candidate]
) -> list[ShardedCorpus]:
    def as_for_the_first(part: ShardedCorpus) -> Tokenizing:
        for candidate in candidates:
            if not reason_to_wait(candidate):
                plan = Planner(config, history, workers, [part]).plan(candidate)
                return plan.tokenizer, plan.encodings[part.kind]
        raise PplflowError("no checkpoint is ready")

    store = history.store
    with head_start(store, workers, as_for_the_first) as on_part:
        return [stages.read_corpus(store, each, config.scoring, on_part) for each in config.corpora]


def _record_logs(store: Store, standings: Sequence[Standing]) -> None:
    """A checkpoint's log holds its whole past, so each series needs only its last-written one."""
    scored = [(s.evaluation, s.candidate) for s in standings if s.evaluation]
    by_age = sorted(scored, key=lambda pair: (pair[0].written_at, pair[0].step or 0))
    for series, (evaluation, candidate) in {pair[0].series: pair for pair in by_age}.items():
        record_log(store, series, training_log(candidate), evaluation.written_at)
