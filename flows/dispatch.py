"""Keep every worker busy: hand out the next checkpoint's shards while the last one's finish.

Shards go out in the checkpoints' order, so a worker loads each checkpoint once.
"""

import logging
import threading
from collections import deque
from collections.abc import Generator, Sequence
from typing import cast

from pplflow.flows.attempt import Attempt
from pplflow.flows.progress import meter_panel
from pplflow.storage.store import LockedError
from pplflow.tasks.discovery import Candidate
from pplflow.tasks.planning import Planner
from pplflow.tasks.survey import Standing

_SECONDS_BETWEEN_LOOKS = 5  # for workers that have joined a cluster
log = logging.getLogger(__name__)


def evaluate_all(planner: Planner, candidates: Sequence[Candidate]) -> Generator[Standing]:
    """What another run is scoring is left for last, so runs side by side share the work."""
    busy = yield from _dispatch(planner, deque(candidates), patient=False)
    for candidate in busy:
        # One at a time: two runs that each waited while holding a lock could wait for ever.
        log.info("%s: waiting until its weights are no longer being scored", candidate.name)
        yield from _dispatch(planner, deque([candidate]), patient=True)


def _dispatch(
    planner: Planner, waiting: deque[Candidate], *, patient: bool
) -> Generator[Standing, None, list[Candidate]]:
    busy = []
    line: deque[Attempt] = deque()
    news = threading.Event()

    def has_room() -> bool:
        # One task more than there are workers, so that none waits for Prefect.
        running = sum(len(attempt.running) for attempt in line)
        return not running or running <= planner.workers.scoring_width()

    with meter_panel() as panel:
        try:
            while waiting or line:
                news.clear()
                for attempt in line:
                    attempt.collect()
                while line and line[-1].queued and has_room():
                    line[-1].submit(news.set)
                if line and not (line[0].queued or line[0].running):
                    if line[0].standing is None:
                        line[0].commit()
                    yield cast(Standing, line.popleft().standing)
                elif waiting and not (line and line[-1].queued) and has_room():
                    line.append(Attempt(planner, waiting.popleft(), panel))
                    try:
                        line[-1].begin(patient=patient)
                    except LockedError:
                        busy.append(line.pop().candidate)
                        continue
                    if waiting and line[-1].queued:
                        planner.hash_ahead(waiting[0])
                else:
                    news.wait(_SECONDS_BETWEEN_LOOKS)
        finally:
            for attempt in line:
                attempt.close()
    return busy
