"""Say what a run would do, without Prefect and without writing to the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from pplflow.config.errors import InputError, PplflowError
from pplflow.config.suite import Config
from pplflow.storage.history import Evaluation, History
from pplflow.storage.store import Store
from pplflow.tasks.discovery import Candidate, discover, reason_to_wait
from pplflow.tasks.ingest import shard_corpus
from pplflow.tasks.planning import Planner
from pplflow.tasks.workers import Workers


@dataclass(frozen=True)
class Standing:
    """Where a checkpoint stands. With no field but `candidate` set, it is yet to be scored."""

    candidate: Candidate
    evaluation: Evaluation | None = None  # committed and current
    is_new: bool = False  # committed by this run
    waiting: str | None = None
    error: PplflowError | None = None

    @property
    def name(self) -> str:
        return self.evaluation.checkpoint if self.evaluation else self.candidate.name

    @property
    def status(self) -> str:
        if self.evaluation:
            return "scored" if self.is_new else "up to date"
        if self.waiting:
            return f"pending: {self.waiting}"
        return f"failed: {self.error}" if self.error else "to score"


class CheckpointsFailedError(PplflowError):
    """Raised after every other checkpoint is scored."""

    def __init__(self, standings: Sequence[Standing]) -> None:
        self.standings = standings
        names_by_cause: dict[str, list[str]] = {}
        for standing in standings:
            if standing.error:
                names_by_cause.setdefault(str(standing.error), []).append(standing.name)
        super().__init__(
            "; ".join(f"{', '.join(names)}: {cause}" for cause, names in names_by_cause.items())
        )
        if all(isinstance(standing.error, InputError) for standing in standings):
            self.exit_status = InputError.exit_status


def survey(config: Config, workers: Workers) -> Iterator[Standing]:
    history = History(Store.open(config.store, dry_run=True))
    sources = {(e.series, e.suite, e.step) for e in history.evaluations}

    @cache
    def planner() -> Planner:
        corpora = [shard_corpus(history.store, c, config.scoring) for c in config.corpora]
        return Planner(config, history, workers, corpora)

    for candidate in discover(config, {e.source for e in history.evaluations}):
        if waiting := reason_to_wait(candidate):
            yield Standing(candidate, waiting=waiting)
        elif (candidate.series, config.suite, candidate.step) not in sources:
            yield Standing(candidate)  # surely new: no need to fetch or read its weights
        else:
            yield _standing(planner(), candidate)


def _standing(planner: Planner, candidate: Candidate) -> Standing:
    try:
        plan = planner.plan(candidate)
    except PplflowError as error:
        return Standing(candidate, error=error)
    except OSError as error:
        return Standing(candidate, error=InputError(str(error)))
    return Standing(candidate, plan.evaluation if planner.is_done(plan) else None)
