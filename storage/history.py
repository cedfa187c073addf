"""What a store has committed, kept at hand while a run decides what is left to do."""

import glob
from dataclasses import dataclass, fields
from datetime import datetime

import duckdb

from pplflow.config.choices import DTypeName
from pplflow.storage.connection import bare_connection
from pplflow.storage.layout import seed_file
from pplflow.storage.store import Store, StoreError


@dataclass(frozen=True)
class Evaluation:
    """One checkpoint on one suite: all that is known before any scoring."""

    content: str
    series: str
    checkpoint: str
    step: int | None
    suite: str
    protocol: str
    setup: str
    weights: str
    tokenizer: str
    scorer: str
    window_length: int
    stride: int
    dtype: DTypeName
    temperature: float
    sample_size: int | None
    source: str
    hub_revision: str | None
    series_origin: str
    suite_origin: str
    empty_documents: int
    written_at: datetime

    @property
    def place(self) -> tuple[str, str, str, str]:
        """The views show one commit per place."""
        return self.series, self.checkpoint, self.suite, self.protocol

    @property
    def bearer(self) -> tuple[str, int | None, str]:
        """What its checkpoint's name stands for."""
        return self.series, self.step, self.weights


@dataclass(frozen=True)
class Commit:
    name: str
    revision: int
    committed_at: datetime
    evaluation: Evaluation


class History:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.commits: list[Commit] = []  # oldest first
        self._current: dict[tuple[str, str, str, str], Commit] = {}
        self.pruned: set[str] = set()  # names of commits that gave up their token losses
        self._owners: dict[str, tuple[str, int | None, str]] = {}
        self._seen = {seed_file("evaluations"), seed_file("pruned")}
        self.refresh()

    def refresh(self) -> None:
        """Read the commits that have appeared since, other runs' too."""
        for path in self._unseen("pruned"):
            self.pruned.update(self.store.read(path)["evaluation"].to_pylist())
            self._seen.add(path)
        unseen = self._unseen("evaluations")
        if not unseen:
            return
        paths = [glob.escape(self.store.url(path)) for path in unseen]
        with bare_connection(self.store.location) as connection:
            try:
                summaries = connection.read_parquet(paths, hive_partitioning=False)
                heads = summaries.filter("slice = 0").order("committed_at")
                rows = heads.to_arrow_table().to_pylist()
            except duckdb.Error as error:
                raise StoreError(f"{error}: run `pplflow store verify`") from error
        self._seen |= unseen
        for row in rows:
            evaluation = Evaluation(**{field.name: row[field.name] for field in fields(Evaluation)})
            commit = Commit(row["evaluation"], row["revision"], row["committed_at"], evaluation)
            self.commits.append(commit)
            self._owners[evaluation.checkpoint] = evaluation.bearer
            if commit.name >= self._current.get(evaluation.place, commit).name:
                self._current[evaluation.place] = commit

    @property
    def evaluations(self) -> list[Evaluation]:
        return [commit.evaluation for commit in self.commits]

    def current(self, evaluation: Evaluation) -> Commit | None:
        """The commit that the views show in this evaluation's place."""
        return self._current.get(evaluation.place)

    def is_current(self, evaluation: Evaluation) -> bool:
        current = self.current(evaluation)
        return current is not None and current.evaluation.content == evaluation.content

    def is_pruned(self, evaluation: Evaluation) -> bool:
        current = self.current(evaluation)
        return current is not None and current.name in self.pruned and self.is_current(evaluation)

    def name_is_taken(self, evaluation: Evaluation) -> bool:
        return self._owners.get(evaluation.checkpoint, evaluation.bearer) != evaluation.bearer

    def next_revision(self, evaluation: Evaluation) -> int:
        current = self.current(evaluation)
        return current.revision + 1 if current else 0

    def _unseen(self, table: str) -> set[str]:
        return {p for p in self.store.files_in(table) - self._seen if p.endswith(".parquet")}
