"""The verdict rule: a pure function of curves. docs/regressions.md says it in words."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pplflow.analysis.baselines import MIN_HISTORY, Baseline, Memory, limit_in_noises
from pplflow.analysis.statistics import (
    ALPHA,
    HARDWARE_NOISE,
    MIN_CLUSTERS,
    Estimates,
    Flags,
    Floats,
    Indices,
    holm,
)


class Reason(IntEnum):
    """Why a slice has its verdict. From `JUMP` on, the verdict is red."""

    ABSENT = 0
    SHORT_HISTORY = 1
    RESTARTED = 2
    TOO_SMALL = 3
    NO_BASELINE = 4
    WITHIN = 5
    ONCE = 6
    UNSURE = 7
    JUMP = 8
    LASTING = 9
    BEHIND = 10
    UNRESOLVED = 11
    NOT_FINITE = 12


@dataclass(frozen=True)
class Curves:
    """Checkpoints x slices. Higher is worse."""

    levels: Floats
    setups: Indices  # equal where two levels were measured alike; -1 where there is none
    restarts: Flags  # nothing ties this level to the one before
    current: Flags  # the slice is part of the suite
    enough: Flags  # it has the documents or tokens to earn an `ok`


@dataclass(frozen=True)
class Limits:
    gross: float  # what is an alarm while the noise is unknown
    behind: float | None = None  # the least lost progress that is an alarm
    tolerance: float | None = None  # replaces both of those, and the noise
    certain: float = np.inf  # a jump so large that the documents need not agree


@dataclass(frozen=True)
class Judged:
    """Checkpoints x slices, in the curves' units."""

    reasons: Indices
    change: Floats  # against the baseline
    band: Floats  # the change that is still noise
    detectable: Floats  # the change that is an alarm at once
    since: Indices  # the baseline's last checkpoint

    @classmethod
    def blank(cls, shape: tuple[int, ...]) -> "Judged":
        change, band, detectable = np.zeros((3, *shape))
        return cls(np.zeros(shape, np.intp), change, band, detectable, np.zeros(shape, np.intp))


# (checkpoint, slices, each baseline's last checkpoint, its length) -> the paired changes
Test = Callable[[int, Indices, Indices, Indices], Estimates]


@np.errstate(invalid="ignore")
def judge(curves: Curves, limits: Limits, test: Test, pinned: Floats | None = None) -> Judged:
    """Judge each checkpoint by those before it.

    `pinned` gives each level's change against a fixed baseline, which `test` knows as the
    checkpoint after the last.
    """
    length, count = shape = curves.levels.shape
    judged = Judged.blank(shape)
    present, finite = curves.setups >= 0, np.isfinite(curves.levels)
    memory = Memory(np.where(finite, curves.levels, np.nan))
    adaptive = limits.tolerance is None and pinned is None
    red, was_over = np.zeros((2, count), bool)
    missed = np.zeros(count, int)

    for at in range(length):
        # An open incident keeps its baseline, so that a new setup cannot close it.
        memory.observe(at, forget=curves.restarts[at] & ~red)
        baseline = memory.baseline()
        if adaptive and limits.behind is not None:
            baseline = memory.with_lost_progress(baseline, at, limits.behind, among=~red)
        change = memory.levels[at] - baseline.level
        if pinned is not None:
            baseline, change = Baseline.at(length, count), pinned[at]
        luck = np.where(baseline.owed > 0, 0, memory.luck(at)) if adaptive else np.zeros(count)
        known = memory.known | (limits.tolerance is not None)
        band, detectable = _limits(limits, memory, luck, slices=present[at].sum())

        over, jump = change > band, change > detectable
        suspect = jump | (over & (red | baseline.is_lowered | (was_over & known)))
        sure = _confirmed(curves, test, at, baseline, band, suspect, red)
        sure |= jump & (change > limits.certain)

        missed = np.where(present[at], 0, missed + 1)
        reasons = _first_that_holds(
            (~present[at] & red & (missed <= MIN_HISTORY), Reason.UNRESOLVED),
            (~present[at], Reason.ABSENT),
            (~finite[at] & (curves.current[at] | red), Reason.NOT_FINITE),
            (
                red & (curves.restarts[at] if pinned is None else np.isnan(change)),
                Reason.UNRESOLVED,
            ),
            (sure & (baseline.owed > 0), Reason.BEHIND),
            (sure & jump, Reason.JUMP),
            (sure, Reason.LASTING),
            (~curves.current[at], Reason.ABSENT),
            (np.isnan(change) & (pinned is not None), Reason.NO_BASELINE),
            (np.isnan(change) & curves.restarts[at], Reason.RESTARTED),
            (~curves.enough[at], Reason.TOO_SMALL),
            (suspect & known, Reason.UNSURE),
            (np.isnan(change) | ~known, Reason.SHORT_HISTORY),
            (over, Reason.ONCE),
        )
        judged.reasons[at], judged.change[at], judged.since[at] = reasons, change, baseline.end
        judged.band[at], judged.detectable[at] = np.where(known, band, np.nan), detectable

        # A broken checkpoint neither opens nor closes a regression.
        was_red, red = red, np.where(present[at] & ~finite[at], red, reasons >= Reason.JUMP)
        was_over = over
        memory.adopt(baseline, where=baseline.is_lowered & sure)
        memory.learn(at, calm=~red & ~was_red)
    return judged


def _limits(limits: Limits, memory: Memory, luck: Floats, slices: int) -> tuple[Floats, Floats]:
    """The change that is an alarm if it lasts, and the one that is an alarm at once."""
    if limits.tolerance is not None:
        return np.full_like(luck, limits.tolerance), np.full_like(luck, limits.tolerance)
    limit = np.maximum(limit_in_noises(slices) * memory.noise, HARDWARE_NOISE)
    return (
        np.where(memory.known, luck + limit, limits.gross / 2),
        np.where(memory.known, luck + 2 * limit, limits.gross),
    )


def _confirmed(
    curves: Curves,
    test: Test,
    at: int,
    baseline: Baseline,
    band: Floats,
    suspect: Flags,
    red: Flags,
) -> Flags:
    """Which suspects the documents bear out."""
    then = curves.setups[np.minimum(baseline.end, at), np.arange(len(red))]
    # Documents are read only to open an incident, or where they have changed since.
    sure: Flags = suspect & red & (curves.setups[at] == then)
    if len(asked := np.flatnonzero(suspect & ~sure)):
        paired = test(at, asked, baseline.end[asked], baseline.length[asked])
        p = np.where(curves.setups[at] >= 0, 1.0, np.nan)
        p[asked] = paired.p_above(-baseline.owed[asked])
        # With too little left to test on, after pruning or a new corpus, the curve alone decides.
        tested = (paired.clusters >= MIN_CLUSTERS) & ~np.isnan(p[asked])
        untested = ~tested & curves.enough[at, asked]
        cleared = tested & (paired.mean + baseline.owed[asked] <= band[asked])
        sure[asked] = (red[asked] | untested | (holm(p)[asked] < ALPHA)) & ~cleared
    return sure


def _first_that_holds(*cases: tuple[Flags, Reason]) -> Indices:
    reasons = np.full(len(cases[0][0]), Reason.WITHIN)
    for holds, reason in reversed(cases):
        reasons[holds] = reason
    return reasons
