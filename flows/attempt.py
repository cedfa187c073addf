"""One checkpoint on its way into the store: plan, tokenize, score, commit."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from prefect.futures import PrefectFuture, wait
from prefect.utilities.annotations import opaque
from rich.progress import Progress

from pplflow.config.errors import InputError, PplflowError
from pplflow.flows.progress import Meter
from pplflow.storage.commits import TokenShard
from pplflow.storage.records import record_failure
from pplflow.storage.store import StoreError
from pplflow.tasks import stages
from pplflow.tasks.discovery import Candidate, reason_to_wait
from pplflow.tasks.fingerprints import CheckpointChangedError, folder_signatures
from pplflow.tasks.host import ScoreJob, SetupError
from pplflow.tasks.planning import Planner, last_written, require_tokens
from pplflow.tasks.survey import Standing
from pplflow.tasks.workers import WorkersError

log = logging.getLogger(__name__)


class Attempt:
    """`standing` is set once the outcome is known. Only an error of the whole run is raised."""

    def __init__(self, planner: Planner, candidate: Candidate, panel: Progress) -> None:
        self.candidate = candidate
        self.standing: Standing | None = None
        self.queued: deque[tuple[int, ScoreJob]] = deque()
        self.running: list[PrefectFuture[int]] = []
        self._planner = planner
        self._panel = panel
        self._first_seen = folder_signatures(candidate.location)
        self._finished: deque[PrefectFuture[int]] = deque()
        self._new_tokens = 0
        self._stop = threading.Event()
        self._held = ExitStack()

    def begin(self, *, patient: bool) -> None:
        """Unless `patient`, raise LockedError if these weights are already being scored."""
        if waiting := reason_to_wait(self.candidate):
            self.standing = self._pending(waiting)
            return
        planner = self._planner
        with self._blaming():
            self._plan = planner.plan(self.candidate)
            if not planner.is_done(self._plan):
                scorer = self._plan.evaluation.scorer
                self._held.enter_context(planner.store.lock(scorer, wait=patient))
                planner.history.refresh()
                self._plan = planner.named(self._plan)
                if not planner.is_done(self._plan):
                    self._prepare()
                    return
            self.standing = Standing(self.candidate, self._plan.evaluation)
            self.close()

    def submit(self, on_finished: Callable[[], None]) -> None:
        def finished(future: PrefectFuture[int]) -> None:
            self._finished.append(future)
            on_finished()

        number, job = self.queued.popleft()
        title = f"{self._plan.evaluation.checkpoint} {number}/{number + len(self.queued)}"
        future = stages.score_shard.submit(
            self._planner.workers, opaque(job), title, self._meter.advance, self._stop
        )
        self.running.append(future)
        future.add_done_callback(finished)

    def collect(self) -> None:
        with self._blaming():
            while self._finished and not self.standing:
                future = self._finished.popleft()
                self.running.remove(future)
                self._new_tokens += future.result()

    def commit(self) -> None:
        with self._blaming():
            evaluation, warnings = stages.commit_evaluation(
                self._planner, self._plan, opaque(self._shards), self._new_tokens, self._started_at
            )
            for warning in warnings:
                log.warning("%s: %s", evaluation.checkpoint, warning)
            self.standing = Standing(self.candidate, evaluation, is_new=True)
            self.close()

    def close(self) -> None:
        """Stop its shards now: Prefect would wait for them."""
        self._stop.set()
        self.queued.clear()
        with self._held:
            running, self.running = self.running, []
            wait(running)

    def _prepare(self) -> None:
        planner, plan = self._planner, self._plan
        self._started_at = datetime.now(UTC)
        self._shards: list[TokenShard] = []
        for corpus in planner.corpora:
            own = planner.stored_tokens(plan, corpus)
            own = own or stages.tokenize_corpus(planner, plan, opaque(corpus))
            require_tokens(corpus, own, plan)
            self._shards += own
        jobs = planner.missing_scores(plan, self._shards) if planner.needs_losses(plan) else []
        self.queued.extend(enumerate(jobs, 1))
        meter = Meter(plan.evaluation.checkpoint, sum(job.tokens for job in jobs), self._panel)
        self._meter = self._held.enter_context(closing(meter))

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (StoreError, WorkersError, SetupError):
            raise
        except (PplflowError, OSError) as error:
            self.close()
            self.standing = self._explain(error)

    def _explain(self, error: Exception) -> Standing:
        """A checkpoint that was rotated away or is being rewritten has not failed."""
        candidate = self.candidate
        if waiting := reason_to_wait(candidate):
            return self._pending(waiting)
        if folder_signatures(candidate.location) != self._first_seen:
            error = CheckpointChangedError()
        if not isinstance(error, CheckpointChangedError):
            return self._failed(
                error if isinstance(error, PplflowError) else InputError(str(error))
            )
        # No later run will look for a model that was asked for by name.
        return Standing(candidate, error=error) if candidate.is_lone else self._pending(str(error))

    def _pending(self, reason: str) -> Standing:
        log.warning("%s waits for the next run: %s", self.candidate.name, reason)
        return Standing(self.candidate, waiting=reason)

    def _failed(self, error: PplflowError) -> Standing:
        candidate, folder = self.candidate, Path(self.candidate.location)
        parts = [path for path in (folder, *folder.glob("*")) if path.exists()]
        log.debug("%s failed", candidate.name, exc_info=error)
        record_failure(
            self._planner.store,
            series=candidate.series,
            checkpoint=candidate.name,
            step=candidate.step,
            suite=self._planner.config.suite,
            source=candidate.location,
            error=str(error),
            written_at=last_written(parts) if folder.is_absolute() and parts else None,
            failed_at=datetime.now(UTC),
        )
        return Standing(candidate, error=error)
