"""Intervals and tests for a change in summed loss, whose tokens come in clusters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

ALPHA = 0.05
MIN_CLUSTERS = 10
# About what differing hardware does to a mean loss: 0.1% of perplexity.
HARDWARE_NOISE = 0.001


@dataclass(frozen=True)
class Estimates:
    """Changes per unit of weight. NaN where there is nothing to estimate from."""

    mean: Floats
    stderr: Floats
    freedom: Floats
    clusters: Floats

    @classmethod
    def unknown(cls, count: int) -> "Estimates":
        return cls(*np.full((4, count), np.nan))

    def put(self, where: Indices, other: "Estimates", source: Indices) -> None:
        for name, values in vars(self).items():
            values[where] = getattr(other, name)[source]

    def margin(self, tail: float = ALPHA / 2) -> Floats:
        """How far the truth lies beyond the mean, on one side, with probability `tail`."""
        return np.asarray(stdtrit(self.freedom, 1 - tail) * self.stderr)

    @np.errstate(divide="ignore", invalid="ignore")
    def p_above(self, bound: Floats | float = 0.0) -> Floats:
        """One-sided: small where the truth is surely above `bound`."""
        distance = bound - self.mean
        t = np.where(distance == 0, 0, distance / self.stderr)
        return np.asarray(stdtr(self.freedom, t))


@np.errstate(divide="ignore", invalid="ignore")
def clustered(differences: Floats, weights: Floats, groups: Indices, count: int) -> Estimates:
    """Per group, sum(differences) / sum(weights), where each entry is an independent cluster.

    The standard error is the jackknife's: the plain sandwich is too small where a few long
    documents hold most of the tokens.
    """

    def per_group(values: Floats) -> Floats:
        return sums_by(groups, values, count)

    total = per_group(weights)
    clusters = per_group(np.sign(weights))
    mean = per_group(differences) / total
    moves = (differences - mean[groups] * weights) / (total[groups] - weights)
    variance = per_group(moves**2) * (clusters - 1) / clusters
    freedom = np.where(clusters > 1, clusters - 1, np.nan)
    return Estimates(mean, np.where(clusters > 1, np.sqrt(variance), np.nan), freedom, clusters)


def sums_by(groups: NDArray[np.integer], values: Floats | Flags, count: int = 0) -> Floats:
    return np.bincount(groups, values, count).astype(np.float64, copy=False)


def holm(p: Floats) -> Floats:
    """Adjust p-values for their number. NaN is no test, and stays."""
    order = np.argsort(p)
    remaining = np.count_nonzero(~np.isnan(p)) - np.arange(len(p))
    adjusted = np.empty_like(p)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * remaining), 1)
    return adjusted


def median(values: Floats) -> Floats:
    """Down each column, of what is not NaN. numpy's nanmedian takes ten times as long."""
    ordered = np.sort(values, axis=0)
    count = np.count_nonzero(~np.isnan(ordered), axis=0)
    columns = np.indices(ordered.shape[1:])
    return np.asarray((ordered[(count - 1) // 2, *columns] + ordered[count // 2, *columns]) / 2)
