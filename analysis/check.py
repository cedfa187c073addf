"""`check`: is this run in trouble?"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

import numpy as np

from pplflow.analysis.incidents import Incident, find_incidents
from pplflow.analysis.lineage import Checkpoint, Rollback, checkpoints_of, in_order, surviving
from pplflow.analysis.losses import LossReader
from pplflow.analysis.queries import run_query
from pplflow.analysis.scored import Scored, read_scored, readable_store
from pplflow.analysis.timeline import Timeline, commits_in_use
from pplflow.analysis.verdicts import (
    SliceVerdict,
    Verdict,
    VerdictHistory,
    dropped_lately,
    judge_timeline,
    no_history,
    restarted_lately,
)
from pplflow.config.check import CheckConfig
from pplflow.config.errors import InputError
from pplflow.storage.store import Store

Status = Literal["broken", "regressed", "failed", "stale", "unjudged", "watch", "ok"]
_EXIT_STATUS = {"broken": 3, "regressed": 3, "failed": 1, "stale": 1, "unjudged": 1}


@dataclass(frozen=True)
class SeriesCheck:
    """One series on one suite."""

    series: str
    suite: str
    status: Status
    summary: str  # the status, in a sentence
    checkpoint: Checkpoint | None  # the newest that was scored
    slices: Sequence[SliceVerdict]  # of that checkpoint, worst first
    incidents: Sequence[Incident]  # of the whole history, open ones first
    detectable: float | None  # the median slice's smallest rise in perplexity that is an alarm
    notes: Sequence[str]  # what else a reader must know: rollbacks, failures, new setups
    history: VerdictHistory
    is_baseline: bool = False  # the newest checkpoint is the pinned one

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS.get(self.status, 0)


def check_store(
    store: str,
    *,
    series: str | None = None,
    suite: str | None = None,
    settings: CheckConfig = CheckConfig(),  # noqa: B008
    max_age_hours: Mapping[str, float | None] | float | None = None,
) -> list[SeriesCheck]:
    """Judge every series on every suite, or those named. This writes nothing.

    `max_age_hours` is by series, or one for all.
    """
    with readable_store(store) as connection:
        extra = [settings.baseline] if series and settings.baseline else None
        commits = read_scored(connection, series=series, checkpoints=extra)
        failures = run_query(connection, "failed_checkpoints", series=series)
        judged_at = {
            ((row["series"], row["suite"]), row["checkpoint"]): row["judged_at"]
            for row in run_query(connection, "first_judged")
        }
    pinned = [commit for commit in commits if commit.checkpoint == settings.baseline]
    if settings.baseline is not None and not pinned:
        raise InputError(
            f"the baseline '{settings.baseline}' is no checkpoint of the store at {store}: "
            "score it first, or take a name from `pplflow sql 'FROM evaluations'`"
        )
    by_series = defaultdict(list)
    for commit in commits:
        by_series[commit.series].append(commit)
    places = {(c.series, c.suite) for c in commits} | {(f["series"], f["suite"]) for f in failures}
    reader = LossReader(Store.open(store))
    checks = []
    for its_series, its_suite in sorted(places):
        if series not in (None, its_series) or suite not in (None, its_suite):
            continue
        place, own = (its_series, its_suite), by_series[its_series]
        lineage, rollbacks = surviving(checkpoints_of(own))
        history = _history(reader, own, lineage, its_suite, pinned, settings)
        its_failures = [f for f in failures if (f["series"], f["suite"]) == place]
        failed = _failures(its_failures, lineage, rollbacks)
        if history.checkpoints or failed:
            seen = _last_seen([judged_at.get((place, c.name), np.inf) for c in history.checkpoints])
            notes = _notes(history, lineage, rollbacks)
            age = (
                max_age_hours.get(its_series)
                if isinstance(max_age_hours, Mapping)
                else max_age_hours
            )
            check = _conclude(its_series, its_suite, history, seen, failed, notes, age)
            is_baseline = bool(check.checkpoint and check.checkpoint.name == settings.baseline)
            checks.append(replace(check, is_baseline=is_baseline))
    return checks


def exit_status(checks: Sequence[SeriesCheck]) -> int:
    """Of several checks: 3 if any is red, else 1 unless green was earned."""
    judged = [check for check in checks if check.status != "unjudged"]

    def is_aside(check: SeriesCheck) -> bool:
        """A model kept for reference, or a side suite on a checkpoint that another covers."""
        newest = check.history.checkpoints[-1]
        if check.is_baseline or (len(check.history.checkpoints) == 1 and newest.step is None):
            return True
        return any(newest in other.history.checkpoints for other in judged)

    if not judged:
        return 1
    return max(c.exit_status for c in checks if c.status != "unjudged" or not is_aside(c))


def _history(
    reader: LossReader,
    commits: Sequence[Scored],
    lineage: Sequence[Checkpoint],
    suite: str,
    pinned: Sequence[Scored],
    settings: CheckConfig,
) -> VerdictHistory:
    by_name = {checkpoint.name: checkpoint for checkpoint in lineage}
    in_use = commits_in_use([commit for commit in commits if commit.suite == suite], list(by_name))
    if not in_use:
        return no_history()
    # Corpora pair by name, so a baseline that was scored as part of another suite will do.
    baseline = sorted(pinned, key=lambda commit: (commit.suite != suite, -commit.revision))
    checkpoints = [by_name[commits[0].checkpoint] for commits in in_use]
    timeline = Timeline(reader, in_use, baseline)
    return judge_timeline(timeline, checkpoints, settings.tolerance)


def _failures(
    rows: Sequence[dict[str, Any]], lineage: Sequence[Checkpoint], rollbacks: Sequence[Rollback]
) -> dict[Checkpoint, str]:
    """The error of each failed checkpoint that no rollback has abandoned."""
    failed = {
        Checkpoint(row["checkpoint"], row["step"], row["written_at"], row["failed_at"]): row[
            "error"
        ]
        for row in rows
    }
    return {
        checkpoint: failed[checkpoint]
        for checkpoint in in_order(list(failed))
        if not any(other.undoes(checkpoint) for other in lineage)
        and not any(rollback.to.is_behind(checkpoint) for rollback in rollbacks)
    }


def _last_seen(judged_at: Sequence[float]) -> int:
    """The last checkpoint that an earlier night judged. With none on record, all but the newest."""
    earlier = [at for at, time in enumerate(judged_at) if time < judged_at[-1]]
    return max(earlier, default=len(judged_at) - 2)


def _notes(
    history: VerdictHistory, lineage: Sequence[Checkpoint], rollbacks: Sequence[Rollback]
) -> list[str]:
    notes = [
        f"Training went back: {rollback.to.name} was written after {len(rollback.abandoned)} at "
        f"its step or above (to {rollback.abandoned[-1]}), which are left out."
        for rollback in rollbacks
    ]
    notes += [
        f"History starts again at {checkpoint} for {count} of {len(history.tracks)} slices: too "
        "little was scored alike before. Score the checkpoint before it again to join the two."
        for checkpoint, count in restarted_lately(history)
    ]
    if gone := dropped_lately(history):
        notes.append(
            f"No longer scored: {gone[0]}" + f" and {len(gone) - 1} more" * (len(gone) > 1) + "."
        )
    if history.checkpoints and history.checkpoints[-1] != lineage[-1]:
        notes.append(f"The series has reached {lineage[-1]}, which this suite has not scored.")
    return notes


def _conclude(
    series: str,
    suite: str,
    history: VerdictHistory,
    seen: int,
    failed: Mapping[Checkpoint, str],
    notes: Sequence[str],
    max_age_hours: float | None,
) -> SeriesCheck:
    newest = history.checkpoints[-1] if history.checkpoints else None
    slices = history.slices_at(len(history.checkpoints) - 1)
    counts = Counter(row.verdict for row in slices)

    def share(verdict: Verdict) -> str:
        return f"{counts[verdict]} of {len(slices)} slices"

    findings: dict[Status, str] = {}
    if counts["broken"]:
        findings["broken"] = f"The loss is not finite in {share('broken')} at {newest}."
    if counts["regressed"]:
        findings["regressed"] = f"{share('regressed')} regressed at {newest}."
    earlier = []
    for checkpoint, error in failed.items():
        later = newest is None or in_order([newest, checkpoint])[0] == newest
        if later or (newest and checkpoint.undoes(newest)):
            findings["failed"] = f"{checkpoint.name} could not be scored: {error}"
        else:
            earlier.append(f"An earlier checkpoint, {checkpoint.name}, failed: {error}")
    if newest and max_age_hours is not None:
        hours = (datetime.now(UTC) - newest.written_at) / timedelta(hours=1)
        if hours > max_age_hours:
            findings["stale"] = (
                f"The newest checkpoint, {newest.name}, is {hours:.1f} hours old; "
                f"the limit is {max_age_hours:g}."
            )
    why = Counter(row.reason for row in slices if row.verdict == "unjudged").most_common()
    if why and counts["unjudged"] == len(slices):
        findings["unjudged"] = f"No verdict on {newest}: {why.pop(0)[0]}."
    if not slices:
        findings["unjudged"] = f"No verdict on {newest}: no document has a loss or an answer."
    if counts["watch"]:
        findings["watch"] = f"No regression at {newest}, but {share('watch')} to watch."
    status, summary = next(iter(findings.items()), ("ok", f"No regression at {newest}."))
    others = [findings[name] for name in ("failed", "stale") if name in findings and name != status]
    unjudged = [f"{count} of {len(slices)} slices not judged: {reason}." for reason, count in why]
    sizes = [row.detectable for row in slices if row.metric == "ppl" and row.detectable is not None]
    return SeriesCheck(
        series,
        suite,
        status,
        summary,
        newest,
        slices,
        find_incidents(history, seen),
        float(np.median(sizes)) if sizes else None,
        [*others, *unjudged, *notes, *earlier],
        history,
    )
