"""The verdict rule: a pure function of curves. docs/regressions.md says it in words."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pplflow.analysis.noise import (
    MIN_HISTORY,
    STRETCH,
    fallen_behind,
    limit_in_noises,
    luck_of,
    noise_of,
)
from pplflow.analysis.statistics import (
    ALPHA,
    HARDWARE_NOISE,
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
    tolerance: float | None = None  # replaces every other limit


@dataclass(frozen=True)
class Judged:
    """Checkpoints x slices, in the curves' units."""

    reasons: Indices
    change: Floats  # against the baseline
    band: Floats  # the change that is still noise
    detectable: Floats  # the change that is an alarm at once
    since: Indices  # the baseline's last checkpoint


# (checkpoint, slices, each baseline's last checkpoint, its length) -> the paired changes
Test = Callable[[int, Indices, Indices, Indices], Estimates]


class _Memory:
    """What the checkpoints so far say about each slice."""

    def __init__(self, levels: Floats) -> None:
        count = levels.shape[1]
        self.levels = levels
        self.steps, self.stretches, self.records = np.full((3, *levels.shape), np.nan)
        self.noise = np.full(count, np.nan)
        self.best, self.best_single = np.full((2, count), np.inf)
        self.best_at, self.best_single_at = np.zeros((2, count), np.intp)
        self.owed = np.zeros(count)  # how far `best` was lowered, for a slice that fell behind

    def observe(self, at: int, forget: Flags) -> None:
        """Take in a checkpoint's levels, before it is judged."""
        self.levels[:at, forget] = self.steps[:at, forget] = self.noise[forget] = np.nan
        self.stretches[:at, forget] = self.records[:at, forget] = np.nan
        self.best[forget] = self.best_single[forget] = np.inf
        self.owed[forget] = 0
        if at >= STRETCH - 1:
            self.stretches[at] = self.levels[at + 1 - STRETCH : at + 1].mean(axis=0)
            self.records[at] = np.fmin(self.records[at - 1], self.stretches[at])

    def learn(self, at: int, calm: Flags) -> None:
        """An incident must not widen the noise that it is measured against: only `calm` counts."""
        if at:
            self.steps[at, calm] = (self.levels[at] - self.levels[at - 1])[calm]
            noise = noise_of(self.steps[: at + 1])
            np.copyto(self.noise, noise, where=calm & ~np.isnan(noise))
        better = self.stretches[at] < self.best
        self.best[better] = self.stretches[at, better]
        self.best_at[better], self.owed[better] = at, 0
        better = self.levels[at] < self.best_single
        self.best_single[better], self.best_single_at[better] = self.levels[at, better], at


@np.errstate(invalid="ignore")
def judge(curves: Curves, limits: Limits, test: Test, pinned: Floats | None = None) -> Judged:
    """Judge each checkpoint by those before it.

    `pinned` gives each level's change against a fixed baseline, which `test` knows as the
    checkpoint after the last.
    """
    length, count = shape = curves.levels.shape
    present, finite = curves.setups >= 0, np.isfinite(curves.levels)
    judged = Judged(np.zeros(shape, np.intp), *np.full((3, *shape), np.nan), np.zeros(shape, int))
    memory = _Memory(np.where(finite, curves.levels, np.nan))
    red, was_over = np.zeros((2, count), bool)
    missed = np.zeros(count, int)
    slices = np.arange(count)

    for at in range(length):
        # An open incident keeps its baseline, so that a new setup cannot close it.
        memory.observe(at, forget=curves.restarts[at] & ~red)
        known = ~np.isnan(memory.noise) & np.isfinite(memory.best)
        adaptive = limits.tolerance is None and pinned is None

        since = np.where(known, memory.best_at, memory.best_single_at)
        lengths, owed = np.where(known, STRETCH, 1), memory.owed.copy()
        baseline = np.where(known, memory.best, memory.best_single)
        behind = np.zeros(count, bool)
        if adaptive and limits.behind is not None:
            behind, start, expected = fallen_behind(
                memory.stretches[: at + 1], memory.records, memory.noise, limits.behind
            )
            target = memory.stretches[start, slices] - expected
            behind &= ~red & (target < baseline)
            since[behind], owed[behind] = start[behind], expected[behind]
            baseline[behind] = target[behind]
        change = memory.levels[at] - np.where(np.isfinite(baseline), baseline, np.nan)
        if pinned is not None:
            change, since, lengths = pinned[at], np.full(count, length), np.ones(count, int)

        if limits.tolerance is None:
            limit = np.maximum(limit_in_noises(present[at].sum()) * memory.noise, HARDWARE_NOISE)
            luck = luck_of(memory.stretches[:at], memory.best, memory.noise) if adaptive else 0
            luck = np.where(owed > 0, 0, luck)
            # Half the alarm level keeps a gross jump red, or it would flicker.
            band = np.where(known, luck + limit, limits.gross / 2)
            detectable = np.where(known, luck + 2 * limit, limits.gross)
        else:
            band = detectable = np.full(count, limits.tolerance)
            known = np.ones(count, bool)

        over, jump = change > band, change > detectable
        suspect = jump | (over & (red | behind | (was_over & known)))
        # Documents are read only to open an incident, or where they have changed since.
        alike = curves.setups[at] == curves.setups[np.minimum(since, at), slices]
        sure = suspect & red & alike
        if len(asked := np.flatnonzero(suspect & ~sure)):
            paired = test(at, asked, since[asked], lengths[asked])
            p = np.where(present[at], 1.0, np.nan)
            p[asked] = paired.p_above(-owed[asked])
            # With no documents left to test on, the curve alone decides.
            untested = np.isnan(p[asked]) & (curves.enough[at, asked] | red[asked])
            sure[asked] = untested | (holm(p)[asked] < ALPHA)
            sure[asked] &= ~(paired.mean + owed[asked] <= band[asked])

        missed = np.where(present[at], 0, missed + 1)
        cases = [
            (~present[at] & red & (missed <= MIN_HISTORY), Reason.UNRESOLVED),
            (~present[at], Reason.ABSENT),
            (~finite[at] & (curves.current[at] | red), Reason.NOT_FINITE),
            (red & curves.restarts[at] & (sure | (pinned is None)), Reason.UNRESOLVED),
            (sure & (owed > 0), Reason.BEHIND),
            (sure & jump, Reason.JUMP),
            (sure, Reason.LASTING),
            (~curves.current[at], Reason.ABSENT),
            (np.isnan(change) & (pinned is not None), Reason.NO_BASELINE),
            (np.isnan(change) & curves.restarts[at], Reason.RESTARTED),
            (~curves.enough[at], Reason.TOO_SMALL),
            (suspect, Reason.UNSURE),
            (np.isnan(change) | ~known, Reason.SHORT_HISTORY),
            (over, Reason.ONCE),
        ]
        reasons = np.full(count, Reason.WITHIN)
        for case, reason in reversed(cases):
            reasons[case] = reason
        judged.reasons[at], judged.change[at], judged.since[at] = reasons, change, since
        judged.band[at], judged.detectable[at] = np.where(known, band, np.nan), detectable

        fell = behind & sure
        memory.best[fell], memory.best_at[fell] = baseline[fell], since[fell]
        memory.owed[fell] = owed[fell]
        # A broken checkpoint neither opens nor closes a regression.
        was_red, red = red, np.where(present[at] & ~finite[at], red, reasons >= Reason.JUMP)
        was_over = over
        memory.learn(at, calm=~red & ~was_red)
    return judged
