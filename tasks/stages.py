"""The Prefect tasks. They pass references, and the store alone says what is done."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE

from pplflow.config.corpus import CorpusConfig
from pplflow.config.suite import ScoringConfig
from pplflow.storage.commits import NameTakenError, TokenShard, commit, write_sums
from pplflow.storage.history import Evaluation
from pplflow.storage.layout import table_file
from pplflow.storage.store import Store
from pplflow.tasks import host, ingest
from pplflow.tasks.fingerprints import CheckpointChangedError
from pplflow.tasks.host import ScoreJob
from pplflow.tasks.ingest import OnPart, ShardedCorpus
from pplflow.tasks.planning import Plan, Planner
from pplflow.tasks.workers import Progress, Workers

Result = TypeVar("Result")


def plain_name(name: str) -> str:
    """Prefect's commands print a run's name as Rich markup, control characters and all."""
    return "".join(c if c.isprintable() and c not in "[]\\" else "_" for c in name)


def stage(title: str) -> Callable[[Callable[..., Result]], "Task[..., Result]"]:
    """Make a task whose runs are named `title`, filled in from their arguments."""

    def run_name(parameters: dict[str, Any]) -> str:
        return plain_name(title.format(**parameters))

    options: dict[str, Any] = {
        "task_run_name": run_name,
        "cache_policy": NO_CACHE,
        "persist_result": False,
    }
    return lambda function: Task(function, **options)


@stage("read {corpus.label}")
def read_corpus(
    store: Store, corpus: CorpusConfig, scoring: ScoringConfig, on_part: OnPart
) -> ShardedCorpus:
    return ingest.shard_corpus(store, corpus, scoring, on_part)


@stage("tokenize {corpus.name}")
def tokenize_corpus(planner: Planner, plan: Plan, corpus: ShardedCorpus) -> list[TokenShard]:
    encoding = plan.encodings[corpus.kind]
    return ingest.tokenize_corpus(planner.store, planner.workers, corpus, plan.tokenizer, encoding)


@stage("score {title}")
def score_shard(
    workers: Workers, job: ScoreJob, title: str, on_progress: Progress, stop: threading.Event
) -> int:
    return workers.call(host.score_shard, job, on_progress=on_progress, stop=stop)


@stage("commit {plan.evaluation.checkpoint}")
def commit_evaluation(
    planner: Planner,
    plan: Plan,
    shards: Sequence[TokenShard],
    new_tokens: int,
    started_at: datetime,
) -> tuple[Evaluation, list[str]]:
    """Return what was committed, and what the user should be warned of."""
    if plan.met_a_save():
        raise CheckpointChangedError
    store, versions = planner.store, json.dumps(ingest.library_versions())
    if not store.exists(vocabulary := table_file("vocabularies", plan.evaluation.tokenizer)):
        planner.workers.call(host.write_vocabulary, store, plan.tokenizer, vocabulary)
    if not planner.needs_losses(plan):
        return plan.evaluation, []
    while True:
        evaluation = planner.named(plan).evaluation
        totals = write_sums(store, evaluation, plan.model.protocol, shards)
        with suppress(NameTakenError):  # by another run, just now
            commit(
                planner.history,
                evaluation,
                totals,
                versions=versions,
                new_tokens=new_tokens,
                started_at=started_at,
            )
            return evaluation, totals.warnings()
