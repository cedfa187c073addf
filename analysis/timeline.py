"""One comparable curve per slice, out of commits whose documents and settings may differ."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np

from pplflow.analysis.baselines import STRETCH
from pplflow.analysis.losses import LossReader
from pplflow.analysis.pairing import estimate, has_blocks, pair
from pplflow.analysis.rule import Curves
from pplflow.analysis.scored import METRICS, Scored
from pplflow.analysis.statistics import MIN_CLUSTERS, Estimates, Floats, Indices


def commits_in_use(commits: Sequence[Scored], order: Sequence[str]) -> list[list[Scored]]:
    """Per checkpoint of `order`, its commits with the one to judge first.

    That is the current one under the series' main protocol, which has scored the most documents.
    A checkpoint that only a passing protocol has scored is left out: it would cut the history.
    """
    by_checkpoint = defaultdict(list)
    sizes: dict[tuple[str, str], int] = {}
    for commit in commits:
        by_checkpoint[commit.checkpoint].append(commit)
        sizes[commit.protocol, commit.checkpoint] = int(commit.documents.sum())
    documents: Counter[str] = Counter()
    for (protocol, _), size in sizes.items():
        documents[protocol] += size
    rank = {protocol: place for place, (protocol, _) in enumerate(documents.most_common())}
    chosen = [
        sorted(by_checkpoint[name], key=lambda commit: (rank[commit.protocol], -commit.revision))
        for name in order
        if name in by_checkpoint
    ]
    ranks = [rank[commits[0].protocol] for commits in chosen]
    spans = {r: (ranks.index(r), len(ranks) - ranks[::-1].index(r)) for r in set(ranks)}
    return [
        commits
        for at, commits in enumerate(chosen)
        if not any(r < ranks[at] and first < at < end for r, (first, end) in spans.items())
    ]


class Timeline:
    """Checkpoints x columns. A pinned baseline, if there is one, is an extra last row."""

    def __init__(
        self, reader: LossReader, commits: Sequence[Sequence[Scored]], pinned: Sequence[Scored]
    ) -> None:
        self.reader = reader
        self.length = len(commits)
        self.commits = [*commits, pinned]
        shape = (len(self.commits), len(commits[0][0].all_slices) * len(METRICS))
        self.means = np.full(shape, np.nan)
        self.setups = np.full(shape, -1)  # -1 where there is no value
        self.current = np.zeros(shape, bool)  # and not from a superseded or passing commit
        self.enough = np.zeros(shape, bool)
        setups: dict[str, int] = {}
        for at, candidates in enumerate(self.commits):
            for commit in reversed(candidates):
                has = commit.units > 0
                columns = commit.columns[has]
                self.means[at, columns] = commit.totals[has] / commit.units[has]
                self.setups[at, columns] = setups.setdefault(commit.setup, len(setups))
                self.current[at, columns] = commit is candidates[0]
                documents = np.minimum(commit.documents[:, None], commit.units)
                enough = (documents >= MIN_CLUSTERS) | has_blocks(commit.units)
                self.enough[at, columns] = enough[has]

    def curves(self, columns: Indices) -> Curves:
        """Where the setup changes, a curve is shifted so that it moves by the true change only."""
        levels = self.means[: self.length, columns]
        setups = self.setups[: self.length, columns]
        restarts = np.zeros(levels.shape, bool)
        last = np.full(len(columns), -1)
        shift = np.zeros(len(columns))
        for at in range(self.length):
            finite = np.isfinite(levels[at])
            moved = finite & (last >= 0) & (setups[at] != self.setups[last, columns])
            for earlier in np.unique(last[moved]):
                own = np.flatnonzero(moved & (last == earlier))
                change = self.change(earlier, at, columns[own])
                restarts[at, own] = np.isnan(change)
                shift[own] = levels[earlier, own] + np.nan_to_num(change) - levels[at, own]
            levels[at] += shift
            last[finite] = at
        return Curves(
            levels,
            setups,
            restarts,
            self.current[: self.length, columns],
            self.enough[: self.length, columns],
        )

    @np.errstate(invalid="ignore", divide="ignore")
    def change(self, earlier: int, at: int, columns: Indices) -> Floats:
        """Between two checkpoints, on what both have scored alike. NaN if that is too little."""
        same = self.setups[earlier, columns] == self.setups[at, columns]
        change = np.where(same, self.means[at, columns] - self.means[earlier, columns], np.nan)
        open_ = ~same & (self.setups[earlier, columns] >= 0) & (self.setups[at, columns] >= 0)
        ways = product(self.commits[at], self.commits[earlier])
        for new, old in sorted(ways, key=lambda way: way[0].setup != way[1].setup):
            if not open_.any():
                break
            totals, units = np.zeros((2, 2, self.means.shape[1]))
            for side, commit in enumerate((old, new)):
                totals[side, commit.columns] = commit.totals
                units[side, commit.columns] = commit.units
            if old.setup == new.setup:
                found = (totals[1] - totals[0]) / units[1]
            elif self._can_pair(old, new):
                pairs = pair(self.reader, [old], new)
                shared = pairs.per_column(pairs.units)
                found = pairs.per_column(pairs.differences) / shared
                # A step measured on a remnant would stay in the curve for good.
                found[shared < units.min(axis=0) / 4] = np.nan
            else:
                continue
            filled = open_ & np.isfinite(found[columns])
            change[filled] = found[columns[filled]]
            open_ &= ~filled
        return change

    def test(self, at: int, ends: Indices, lengths: Indices, columns: Indices) -> Estimates:
        """Each column's paired change against the mean of `lengths` checkpoints up to `ends`."""
        estimates = Estimates.unknown(len(columns))
        for baseline in np.unique(ends * (STRETCH + 1) + lengths):
            end, length = divmod(int(baseline), STRETCH + 1)
            own = np.flatnonzero((ends == end) & (lengths == length))
            for candidate in self.commits[at]:
                baselines = [
                    commit
                    for commits in self.commits[end - length + 1 : end + 1]
                    if (commit := next((c for c in commits if self._can_pair(c, candidate)), None))
                ]
                if len(own) and len(baselines) == length:
                    found = estimate(pair(self.reader, baselines, candidate), columns[own])
                    estimates.put(own, found, columns[own])
                    own = own[np.isnan(estimates.mean[own])]
        return estimates

    def _can_pair(self, old: Scored, new: Scored) -> bool:
        return old.protocol == new.protocol and all(map(self.reader.has_documents, (old, new)))
