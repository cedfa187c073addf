"""`compare`: do two checkpoints differ, slice by slice?"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pplflow.analysis.changes import SliceChange, slice_changes
from pplflow.analysis.explain import Explanation, explain
from pplflow.analysis.losses import LossReader
from pplflow.analysis.pairing import Pairs, pair
from pplflow.analysis.scored import Scored, read_scored, readable_store
from pplflow.analysis.statistics import Indices
from pplflow.config.errors import InputError
from pplflow.storage.store import Store


@dataclass(frozen=True)
class Comparison:
    baseline: str
    candidate: str
    suite: str
    protocol: str
    slices: Sequence[SliceChange]  # worst first
    explanations: Sequence[Explanation]
    notes: Sequence[str]


def compare_checkpoints(
    store: str,
    baseline: str,
    candidate: str,
    *,
    suite: str | None = None,
    cluster_by: str | None = None,
    fail_above: float | None = None,
    explained: int = 3,
) -> Comparison:
    """`cluster_by` names a field of the documents. `fail_above` is in percent, or points."""
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise InputError(f"--fail-above takes a percentage of 0 or more, not {fail_above}")
    with readable_store(store) as connection:
        commits = read_scored(connection, checkpoints=[baseline, candidate])
    old, new, notes = _choose(commits, baseline, candidate, suite, store)
    pairs = pair(LossReader(Store.open(store)), [old], new, any_tokens=True)
    if not pairs.units.any():
        raise InputError(
            f"{baseline} and {candidate} share no scored document: score both on the same corpora"
        )
    clusters = _clusters(pairs, cluster_by) if cluster_by else None
    changes = slice_changes(pairs, clusters, fail_above)

    only = [int(commit.documents.sum()) - len(pairs.rows) for commit in (old, new)]
    if any(only):
        notes.append(
            f"Only the {len(pairs.rows):,} shared documents are compared: {baseline} has "
            f"{only[0]:,} others, and {candidate} has {only[1]:,}."
        )
    if any(row.metric == "bpb" for row in changes.values()):
        notes.append("The tokenizers or protocols differ, so losses are compared in bits per byte.")
    if old.protocol != new.protocol:
        notes.append(f"{baseline} was scored under '{old.protocol}', which itself moves the loss.")
    moved = [labels for (labels, metric), row in changes.items() if metric == "ppl" and row.change]
    explanations = [explain(pairs, labels) for labels in moved[:explained]]
    rows = list(changes.values())
    return Comparison(baseline, candidate, new.suite, new.protocol, rows, explanations, notes)


def _choose(
    commits: Sequence[Scored], baseline: str, candidate: str, suite: str | None, store: str
) -> tuple[Scored, Scored, list[str]]:
    """The two current commits that are most alike."""
    sides = []
    for name in (baseline, candidate):
        own = [c for c in commits if c.checkpoint == name and suite in (None, c.suite)]
        if not own:
            where = f"suite '{suite}'" if suite else f"the store at {store}"
            raise InputError(
                f"no checkpoint '{name}' in {where}: list them with "
                "`pplflow sql 'SELECT checkpoint, suite FROM evaluations'`"
            )
        own.sort(key=lambda commit: commit.revision)
        sides.append({(commit.suite, commit.protocol): commit for commit in own}.values())

    def likeness(way: tuple[Scored, ...]) -> tuple[bool, bool, int]:
        old, new = way
        shared = min(old.documents.sum(), new.documents.sum())
        return old.suite == new.suite, old.protocol == new.protocol, int(shared)

    old, new = max(product(*sides), key=likeness)
    others = set.intersection(*({commit.suite for commit in side} for side in sides)) - {new.suite}
    hint = f"Both were also scored on {', '.join(sorted(others))}: choose with --suite."
    return old, new, [hint] if others else []


def _clusters(pairs: Pairs, field: str) -> Indices:
    """Number the documents by a field. One that lacks it is a cluster of its own."""
    if field in ("doc_id", "category"):
        values = pairs.reader.labels(pairs.candidate, pairs.rows, field)
    else:
        metas = pairs.reader.labels(pairs.candidate, pairs.rows, "meta")
        values = [_field_of(json.loads(meta), field) for meta in metas]
    if all(value is None for value in values):
        raise InputError(f"no document has a field '{field}': see `meta` in the view `documents`")
    numbers: dict[object, int] = {}
    keys = (row if value is None else repr(value) for row, value in enumerate(values))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _field_of(value: Any, path: str) -> Any:
    if not isinstance(value, dict):
        return None
    first, _, rest = path.partition(".")
    return value[path] if path in value else _field_of(value.get(first), rest)
