"""Commits and their slice totals, as arrays.

Every metric is a total over a number of units, and higher is worse: loss over tokens, or wrong
answers over items. A slice has one column per metric, numbered `slice * len(METRICS) + metric`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pplflow.analysis.queries import query_text
from pplflow.analysis.statistics import Floats, Indices
from pplflow.storage.connection import connect
from pplflow.storage.store import StoreError

METRICS = ("ppl", "acc", "acc_norm", "acc_ppl")
FLAGS = ("correct", "correct_norm", "correct_ppl")


@dataclass(frozen=True, order=True)
class Slice:
    corpus: str
    language: str
    domain: str
    kind: str

    def __str__(self) -> str:
        return f"{self.language}/{self.domain} in {self.corpus}"


@dataclass(frozen=True, eq=False)
class Scored:
    """One commit. Its arrays have a row for each of its own slices."""

    evaluation: str
    content: str
    revision: int
    series: str
    checkpoint: str
    step: int | None
    suite: str
    protocol: str
    setup: str
    tokenizer: str
    scorer: str
    written_at: datetime
    committed_at: datetime
    all_slices: Sequence[Slice]  # of all the commits that were read with it
    slice_ids: Indices  # into `all_slices`
    slice_encodings: pa.ChunkedArray
    documents: Indices
    totals: Floats  # slices x metrics
    units: Floats  # 0 where a slice does not have the metric

    @cached_property
    def columns(self) -> Indices:
        return columns_of(self.slice_ids)

    @cached_property
    def encodings(self) -> dict[str, str]:
        corpora = (self.all_slices[number].corpus for number in self.slice_ids)
        return dict(zip(corpora, self.slice_encodings.to_pylist(), strict=True))

    def same_tokens(self, other: "Scored", corpus: str) -> bool:
        """Whether the two cut this corpus into the same tokens and windows."""
        encoding = self.encodings.get(corpus)
        return self.protocol == other.protocol and encoding == other.encodings.get(corpus)


@contextmanager
def readable_store(store: str) -> Iterator[duckdb.DuckDBPyConnection]:
    try:
        with connect(store) as connection:
            yield connection
    except duckdb.Error as error:
        raise StoreError(f"{error}: run `pplflow store verify`") from error


def read_scored(
    connection: duckdb.DuckDBPyConnection,
    *,
    series: str | None = None,
    checkpoints: Sequence[str] | None = None,
) -> list[Scored]:
    """The commits of a series and of some checkpoints, or else all. The oldest comes first."""
    values = {"series": series, "checkpoints": checkpoints}
    rows = connection.sql(query_text("scored_slices"), params=values).to_arrow_table()
    if not len(rows):
        return []
    # A commit is one file, and DuckDB keeps a file's rows together and in order.
    firsts = np.flatnonzero(rows["slice"].to_numpy() == 0)
    provenance = [field.name for field in fields(Scored) if field.name in rows.column_names]
    heads = rows.select(provenance).take(firsts).to_pylist()
    all_slices, slice_ids = _number_slices(rows)
    totals, units = totals_and_units(rows, rows["labelled"].fill_null(0).to_numpy())
    documents = rows["documents"].to_numpy()
    commits = [
        Scored(
            **head | {"documents": documents[start:end]},
            all_slices=all_slices,
            slice_ids=slice_ids[start:end],
            slice_encodings=rows["encoding"][start:end],
            totals=totals[start:end],
            units=units[start:end],
        )
        for head, start, end in zip(heads, firsts, [*firsts[1:], len(rows)], strict=True)
    ]
    return sorted(commits, key=lambda commit: commit.committed_at)


def totals_and_units(rows: pa.Table, items: Indices | int) -> tuple[Floats, Floats]:
    """Rows x metrics, from slice totals or document sums. `items` is how many a row has."""

    def numbers(name: str) -> Floats:
        return np.asarray(rows[name].cast(pa.float64()).fill_null(0))

    loss = numbers("nll_sum")
    units = [numbers("tokens"), *(rows[flag].is_valid().to_numpy() * items for flag in FLAGS)]
    # A broken model's answers are not wrong: they are not there.
    wrong = [
        np.where(np.isfinite(loss), count - numbers(flag), np.nan)
        for flag, count in zip(FLAGS, units[1:], strict=True)
    ]
    return np.column_stack([loss, *wrong]), np.column_stack(units)


def columns_of(slice_ids: Indices) -> Indices:
    return slice_ids[:, None] * len(METRICS) + np.arange(len(METRICS))


@np.errstate(over="ignore")
def as_level(mean: Floats, is_loss: bool | np.ndarray) -> Floats:
    """A mean as people read it: a perplexity, or an accuracy."""
    return np.where(is_loss, np.exp(mean), 1 - mean)


@np.errstate(over="ignore")
def as_change(rise: Floats, is_loss: bool | np.ndarray) -> Floats:
    """A rise of a mean as people read it: 0.7 is 70% more perplexity, -0.1 ten points less."""
    return np.where(is_loss, np.expm1(rise), 0 - rise)


def _number_slices(rows: pa.Table) -> tuple[list[Slice], Indices]:
    names = [field.name for field in fields(Slice)]
    numbered = rows.select(names).append_column("row", pa.array(np.arange(len(rows))))
    groups = numbered.group_by(names).aggregate([("row", "list")])
    groups = groups.sort_by([(name, "ascending") for name in names])
    members = groups["row_list"].combine_chunks()
    slice_ids = np.empty(len(rows), np.intp)
    slice_ids[pc.list_flatten(members).to_numpy()] = pc.list_parent_indices(members).to_numpy()
    return [Slice(**labels) for labels in groups.select(names).to_pylist()], slice_ids
