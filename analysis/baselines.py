"""What a slice is held to: its best stretch so far, its noise, and the progress it should make."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from pplflow.analysis.statistics import Flags, Floats, Indices, median

STRETCH = 3  # checkpoints in a baseline
MIN_HISTORY = 8  # checkpoints before the noise is known
_LAGS = (6, 9, 12)  # how far back to look for the start of a drift


@dataclass(frozen=True)
class Baseline:
    """Per slice: the mean of `length` checkpoints up to `end`, less the progress `owed` since."""

    level: Floats
    end: Indices
    length: Indices
    owed: Floats
    is_lowered: Flags  # just now, for a slice that fell behind

    @classmethod
    def at(cls, checkpoint: int, count: int) -> "Baseline":
        zeros = np.zeros(count)
        return cls(zeros, np.full(count, checkpoint), np.full(count, 1), zeros, zeros > 0)


class Memory:
    """What the checkpoints so far say about each slice. Matrices are checkpoints x slices."""

    def __init__(self, levels: Floats) -> None:
        count = levels.shape[1]
        self.levels = levels
        self.noise = np.full(count, np.nan)
        self._steps, self._stretches, self._records = np.full((3, *levels.shape), np.nan)
        self._best, self._best_single = np.full(count, np.nan), np.full(count, np.nan)
        self._best_at, self._best_single_at = np.zeros((2, count), np.intp)
        self._owed = np.zeros(count)

    @property
    def known(self) -> Flags:
        return np.asarray(~np.isnan(self.noise + self._best))

    def observe(self, at: int, forget: Flags) -> None:
        """Take in a checkpoint's levels, before it is judged."""
        for past in (self.levels, self._steps, self._stretches, self._records):
            past[:at, forget] = np.nan
        self.noise[forget] = self._best[forget] = self._best_single[forget] = np.nan
        self._owed[forget] = 0
        if at >= STRETCH - 1:
            self._stretches[at] = self.levels[at + 1 - STRETCH : at + 1].mean(axis=0)
            self._records[at] = np.fmin(self._records[at - 1], self._stretches[at])

    def learn(self, at: int, calm: Flags) -> None:
        """An incident must not widen the noise that it is measured against: only `calm` counts."""
        if at:
            self._steps[at, calm] = (self.levels[at] - self.levels[at - 1])[calm]
            noise = _noise_of(self._steps[: at + 1])
            np.copyto(self.noise, noise, where=calm & ~np.isnan(noise))
        better = _is_better(self._stretches[at], self._best)
        self._best[better], self._best_at[better] = self._stretches[at, better], at
        self._owed[better] = 0
        better = _is_better(self.levels[at], self._best_single)
        self._best_single[better], self._best_single_at[better] = self.levels[at, better], at

    def baseline(self) -> Baseline:
        """The best stretch. Early on, a stretch is so steep that its mean would hide a jump."""
        known = self.known
        return Baseline(
            np.where(known, self._best, self._best_single),
            np.where(known, self._best_at, self._best_single_at),
            np.where(known, STRETCH, 1),
            self._owed.copy(),
            np.zeros_like(known),
        )

    def luck(self, at: int) -> Floats:
        """How far below their true level the best of several equally good stretches lies.

        Without this allowance a long plateau would be held to its luckiest three nights.
        """
        near = np.count_nonzero(self._stretches[:at] <= self._best + 2 * self.noise, axis=0)
        rivals = np.maximum(near / STRETCH, 1)
        expected_extreme = ndtri((rivals - 0.375) / (rivals + 0.25))  # Blom's approximation
        return np.asarray(expected_extreme * self.noise / (2 * STRETCH) ** 0.5)

    def with_lost_progress(self, base: Baseline, at: int, least: float, among: Flags) -> Baseline:
        """Hold a slice that got worse, while the others went on, to where it should be.

        A slice is expected to repeat its earlier progress, slowed as the median slice's has.
        """
        for start in (at - lag for lag in _LAGS if at - lag >= MIN_HISTORY - 1):
            progress = self._stretches[start] - self._stretches[at]
            # From record to record, so that mending a spike does not count as progress.
            earlier = self._records[max((start + 1) // 2, start - 12)] - self._records[start]
            usual, usual_earlier, noise = median(np.column_stack([progress, earlier, self.noise]))
            if usual > noise and usual_earlier > 0:
                # The cap: a leap, as when a language joins the mix, cannot be repeated.
                expected = np.minimum(earlier * min(usual / usual_earlier, 1), 1.5 * usual)
                target = self._stretches[start] - expected
                # Merely standing still is what a slice does that has learnt all it can.
                worsened = progress < 0
                matters = expected - progress > np.maximum(3 * self.noise, least)
                behind = among & worsened & matters & (target < base.level)
                base = Baseline(
                    np.where(behind, target, base.level),
                    np.where(behind, start, base.end),
                    base.length,
                    np.where(behind, expected, base.owed),
                    base.is_lowered | behind,
                )
        return base

    def adopt(self, baseline: Baseline, where: Flags) -> None:
        """Keep a lowered baseline: a drift must not turn green by getting old."""
        self._best[where], self._best_at[where] = baseline.level[where], baseline.end[where]
        self._owed[where] = baseline.owed[where]


def limit_in_noises(slices: int) -> float:
    """Two, or with many slices as many as any of them reaches by chance one night in fifty."""
    return max(2.0, float(ndtri(1 - 0.02 / max(slices, 1))) / 2**0.5)


def _noise_of(steps: Floats) -> Floats:
    """The spread of recent step-to-step changes, at least the median slice's. NaN if unknown."""
    # Early changes are large and say little about today's, so the window grows only slowly.
    recent = steps[-min(max(len(steps) // 2, 12), 48) :]
    spread = 1.4826 * median(np.abs(recent - median(recent)))
    spread[np.count_nonzero(~np.isnan(recent), axis=0) < MIN_HISTORY - 1] = np.nan
    return np.maximum(spread, median(spread))


def _is_better(level: Floats, best: Floats) -> Flags:
    return ~(level >= best) & ~np.isnan(level)
