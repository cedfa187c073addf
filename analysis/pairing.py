"""Pair the documents of commits, and estimate each slice's change on those they share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from pplflow.analysis.losses import LossReader
from pplflow.analysis.scored import METRICS, Scored, columns_of
from pplflow.analysis.statistics import (
    MIN_CLUSTERS,
    Estimates,
    Flags,
    Floats,
    Indices,
    clustered,
    sums_by,
)

BLOCK_TOKENS = 128


@dataclass(frozen=True)
class Pairs:
    """The candidate's documents that every baseline has too, under the candidate's labels."""

    reader: LossReader
    baselines: Sequence[Scored]
    candidate: Scored
    baseline_rows: list[Indices]
    rows: Indices
    slice_ids: Indices
    before: Floats  # documents x metrics: the mean over the baselines
    after: Floats
    units: Floats

    @property
    def column_count(self) -> int:
        return len(self.candidate.all_slices) * len(METRICS)

    @property
    @np.errstate(invalid="ignore")
    def differences(self) -> Floats:
        return self.after - self.before

    def in_bits_per_byte(self, slices: Flags) -> "Pairs":
        """With these slices' losses over bytes, which unlike tokens mean the same to all."""
        own = slices[self.slice_ids]
        new = self.reader.documents(self.candidate).bytes[self.rows[own]]
        old = self.reader.documents(self.baselines[0]).bytes[self.baseline_rows[0][own]]
        units, before = self.units.copy(), self.before.copy()
        units[own, 0] = new * np.log(2)
        # A protocol may score only part of a document.
        before[own, 0] *= new / np.maximum(old, 1)
        return replace(self, units=units, before=before)

    def per_column(self, values: Floats | Flags) -> Floats:
        """Add up documents x metrics."""
        columns = columns_of(self.slice_ids).ravel()
        return sums_by(columns, values.ravel(), self.column_count)


def pair(
    reader: LossReader, baselines: Sequence[Scored], candidate: Scored, *, any_tokens: bool = False
) -> Pairs:
    """Documents that were cut into other tokens or windows are left out, unless `any_tokens`."""
    ours = reader.documents(candidate)
    theirs = [reader.documents(baseline) for baseline in baselines]
    comparable = np.array(
        [
            any_tokens or all(candidate.same_tokens(other, labels.corpus) for other in baselines)
            for labels in candidate.all_slices
        ]
    )
    matches = [_positions(ours.keys, other.keys) for other in theirs]
    shared = reduce(np.logical_and, (match >= 0 for match in matches), comparable[ours.slice_ids])
    rows = np.flatnonzero(shared)
    matches = [match[rows] for match in matches]
    before = np.mean([other.totals[at] for other, at in zip(theirs, matches, strict=True)], axis=0)
    return Pairs(
        reader,
        baselines,
        candidate,
        matches,
        rows,
        ours.slice_ids[rows],
        before,
        ours.totals[rows],
        ours.units[rows],
    )


def by_documents(pairs: Pairs, clusters: Indices | None = None) -> Estimates:
    """Per column. `clusters` numbers the documents, alike where they are not independent."""
    differences, units, slice_ids = pairs.differences, pairs.units, pairs.slice_ids
    if clusters is not None:
        _, firsts, merged = np.unique(
            clusters * pairs.column_count + slice_ids, return_index=True, return_inverse=True
        )
        differences, units = (
            np.column_stack([sums_by(merged, metric) for metric in values.T])
            for values in (differences, units)
        )
        slice_ids = slice_ids[firsts]
    columns = columns_of(slice_ids).ravel()
    found = clustered(differences.ravel(), units.ravel(), columns, pairs.column_count)
    # Answers that flip are rare events, whose spread a sample understates: as Agresti and Min
    # do, count half a flip more each way.
    is_accuracy = np.arange(pairs.column_count) % len(METRICS) > 0
    extra = is_accuracy / (pairs.per_column(pairs.units) + 2)
    return replace(found, stderr=np.hypot(found.stderr, extra))


def estimate(pairs: Pairs, columns: Indices) -> Estimates:
    """Per column, by documents. Those of `columns` that have too few go by blocks of tokens."""
    estimates = by_documents(pairs)
    tokens = pairs.per_column(pairs.units)[columns]
    few = (estimates.clusters[columns] < MIN_CLUSTERS) & has_blocks(tokens)
    for column in columns[few]:
        if blocks := _by_blocks(pairs, np.flatnonzero(pairs.slice_ids == column // len(METRICS))):
            estimates.put(np.array([column]), blocks, np.array([0]))
    return estimates


def has_blocks(tokens: Floats) -> Flags:
    return tokens >= MIN_CLUSTERS * BLOCK_TOKENS


@np.errstate(invalid="ignore")
def _by_blocks(pairs: Pairs, documents: Indices) -> Estimates | None:
    commits = [pairs.candidate, *pairs.baselines]
    losses = []
    for commit, rows in zip(commits, [pairs.rows, *pairs.baseline_rows], strict=True):
        if (tokens := pairs.reader.tokens(commit, rows[documents])) is None:
            return None
        losses.append(tokens.nll[tokens.scored])
    differences = losses[0] - np.mean(losses[1:], axis=0)
    # Neighbouring blocks share a topic, so a long text gets longer blocks rather than more.
    count = min(len(differences) // BLOCK_TOKENS, 3 * MIN_CLUSTERS)
    blocks = np.arange(len(differences)) * count // len(differences)
    sizes = sums_by(blocks, np.ones(len(blocks)))
    return clustered(sums_by(blocks, differences), sizes, np.zeros(count, np.intp), 1)


def _positions(keys: Indices, among: Indices) -> Indices:
    """Where each key stands in `among`, or -1."""
    position_of = np.full(max(keys.max(), among.max()) + 1, -1)
    position_of[among] = np.arange(len(among))
    return position_of[keys]
