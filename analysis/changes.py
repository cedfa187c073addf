"""Each slice's change between two commits, with its interval and what it amounts to."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pplflow.analysis.pairing import Pairs, by_documents, estimate
from pplflow.analysis.scored import METRICS, Slice
from pplflow.analysis.statistics import (
    ALPHA,
    HARDWARE_NOISE,
    MIN_CLUSTERS,
    Estimates,
    Floats,
    Indices,
    holm,
)

# Worst first.
Finding = Literal["broken", "worse", "better", "unjudged", "no difference", "negligible"]


@dataclass(frozen=True)
class SliceChange:
    """A change of 0.7 is 70% more `ppl` or `bpb`; one of -0.1 is ten points of accuracy less."""

    corpus: str
    language: str
    domain: str
    metric: str  # ppl, or bpb where tokens do not pair, or an accuracy
    finding: Finding  # `negligible` is under 0.1%, about what differing hardware causes
    documents: int  # that both were scored on
    baseline: float
    candidate: float
    change: float
    low: float | None  # of the 95% interval
    high: float | None
    p: float | None  # two-sided, with Holm's correction across the rows
    share_worse: float  # of the documents
    exceeds: bool  # significantly worse than `fail_above` allows


@np.errstate(all="ignore")
def slice_changes(
    pairs: Pairs, clusters: Indices | None, fail_above: float | None
) -> dict[tuple[Slice, str], SliceChange]:
    """By slice and stored metric, worst first."""
    (old,), new = pairs.baselines, pairs.candidate
    alike = np.array([new.same_tokens(old, labels.corpus) for labels in new.all_slices])
    nats_per_token = pairs.per_column(pairs.differences) / pairs.per_column(pairs.units)
    pairs = pairs.in_bits_per_byte(~alike)
    columns = np.flatnonzero(pairs.per_column(pairs.units))
    slice_ids, metrics = np.divmod(columns, len(METRICS))
    is_ppl, is_bpb = (metrics == 0) & alike[slice_ids], (metrics == 0) & ~alike[slice_ids]
    # A change in bpb is a share of the baseline's loss, which is a sample too.
    weights, by_bytes = pairs.units.copy(), ~alike[pairs.slice_ids]
    weights[by_bytes, 0] = pairs.before[by_bytes, 0]
    weighted = replace(pairs, units=weights)
    if clusters is None:
        found = estimate(weighted, columns[is_ppl])
    else:
        found = by_documents(weighted, clusters)
    found = Estimates(*(values[columns] for values in vars(found).values()))
    units, documents, worse, before, after = (
        pairs.per_column(values)[columns]
        for values in (
            pairs.units,
            pairs.units > 0,
            (pairs.units > 0) & ~(pairs.differences <= 0),
            pairs.before,
            pairs.after,
        )
    )
    before, after = before / units, after / units

    def level(mean: Floats) -> Floats:
        return np.select([is_ppl, is_bpb], [np.exp(mean), mean], 1 - mean)

    def change(rise: Floats) -> Floats:
        return np.select([is_ppl, is_bpb], [np.expm1(rise), rise], 0 - rise)

    enough = found.clusters >= MIN_CLUSTERS
    one_sided = np.where(enough, found.p_above(), np.nan)
    p = holm(2 * np.minimum(one_sided, 1 - one_sided))
    low, high = np.sort([change(found.mean + side * found.margin()) for side in (-1, 1)], axis=0)
    findings = np.select(
        [
            ~np.isfinite(after),
            ~enough | ~np.isfinite(before),
            (metrics == 0) & (np.abs(nats_per_token[columns]) < HARDWARE_NOISE),
            (p < ALPHA) & (found.mean > 0),
            p < ALPHA,
        ],
        ["broken", "unjudged", "negligible", "worse", "better"],
        "no difference",
    )
    exceeds = np.zeros(len(columns), bool)
    if fail_above is not None:
        share = fail_above / 100
        allowed = np.where(is_ppl, math.log1p(share), share)
        beyond = holm(found.p_above(allowed)) < ALPHA
        exceeds = (findings == "broken") | (beyond & (findings != "negligible"))
    table: dict[str, NDArray[Any]] = {
        "metric": np.where(is_bpb, "bpb", np.array(METRICS)[metrics]),
        "finding": findings,
        "documents": documents.astype(int),
        "baseline": level(before),
        "candidate": level(after),
        "change": change(found.mean),
        **{
            name: np.ma.array(values, mask=np.isnan(p))
            for name, values in (("low", low), ("high", high), ("p", p))
        },
        "share_worse": worse / documents,
        "exceeds": exceeds,
    }
    changes = {}
    for at, row in enumerate(zip(*(values.tolist() for values in table.values()), strict=True)):
        labels = new.all_slices[slice_ids[at]]
        changes[labels, METRICS[metrics[at]]] = SliceChange(
            labels.corpus, labels.language, labels.domain, **dict(zip(table, row, strict=True))
        )
    return dict(sorted(changes.items(), key=lambda item: _severity(item[1])))


def _severity(row: SliceChange) -> tuple[int, float]:
    return get_args(Finding).index(row.finding), -np.nan_to_num(abs(row.change))
