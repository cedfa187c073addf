"""What a healthy curve does by chance, and what progress it should make.

Arrays are checkpoints x slices.
"""

import numpy as np
from scipy.special import ndtri

from pplflow.analysis.statistics import Flags, Floats, Indices, median

STRETCH = 3  # checkpoints in a baseline
MIN_HISTORY = 8  # checkpoints before the noise is known
_LAGS = (6, 9, 12)


def noise_of(steps: Floats) -> Floats:
    """The spread of recent step-to-step changes, at least the median slice's. NaN if unknown."""
    # Early changes are large and say little about today's, so the window grows only slowly.
    recent = steps[-min(max(len(steps) // 2, 12), 48) :]
    spread = 1.4826 * median(np.abs(recent - median(recent)))
    spread[np.count_nonzero(~np.isnan(recent), axis=0) < MIN_HISTORY - 1] = np.nan
    return np.maximum(spread, median(spread))


def limit_in_noises(slices: int) -> float:
    """Two, or with many slices as many as any of them reaches by chance one night in fifty."""
    return max(2.0, float(ndtri(1 - 0.02 / max(slices, 1))) / 2**0.5)


def luck_of(stretches: Floats, best: Floats, noise: Floats) -> Floats:
    """How far below their true level the best of several equally good stretches lies.

    Without this allowance a long plateau would be held to its luckiest three nights.
    """
    rivals = np.maximum(np.count_nonzero(stretches <= best + 2 * noise, axis=0) / STRETCH, 1)
    expected_extreme = ndtri((rivals - 0.375) / (rivals + 0.25))  # Blom's approximation
    return np.asarray(expected_extreme * noise / (2 * STRETCH) ** 0.5)


def fallen_behind(
    stretches: Floats, records: Floats, noise: Floats, least: float
) -> tuple[Flags, Indices, Floats]:
    """Slices that all but stopped improving while the others went on.

    A slice is expected to repeat its earlier progress, slowed as the median slice's has slowed.
    `records` is the best stretch so far, so that mending a spike does not count as progress.
    Returns which slices, since which checkpoint, and the progress that each should have made.
    """
    now = len(stretches) - 1
    behind, since, owed = np.zeros(len(noise), bool), np.zeros(len(noise), np.intp), noise * 0
    for start in (now - lag for lag in _LAGS if now - lag >= MIN_HISTORY - 1):
        progress = stretches[start] - stretches[now]
        earlier = records[max((start + 1) // 2, start - 12)] - records[start]
        usual, usual_earlier, usual_noise = median(np.column_stack([progress, earlier, noise]))
        if usual > usual_noise and usual_earlier > 0:
            expected = earlier * min(usual / usual_earlier, 1)
            found = (progress < np.minimum(expected / 4, usual)) & (
                expected - progress > np.maximum(3 * noise, least)
            )
            behind |= found
            since[found], owed[found] = start, expected[found]
    return behind, since, owed
