"""Commit an evaluation: its document sums, and last of all its summary, which makes it visible."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pplflow.config.choices import Kind
from pplflow.config.errors import PplflowError
from pplflow.scoring.protocols import Protocol
from pplflow.storage.history import Evaluation, History
from pplflow.storage.keys import commit_name
from pplflow.storage.layout import score_file, table_file
from pplflow.storage.schemas import SCHEMAS, SLICE_TOTALS
from pplflow.storage.store import Store
from pplflow.storage.sums import document_sums

_ROW_GROUP_DOCUMENTS = 100_000


class NameTakenError(PplflowError):
    """Since the evaluation was planned, other weights were committed under its name."""


@dataclass(frozen=True)
class TokenShard:
    corpus: str
    kind: Kind
    encoding: str
    labels: str
    tokens: str
    parts: tuple[int, ...]  # the number of scored tokens in each

    def score_files(self, scorer: str) -> list[str]:
        return [score_file(scorer, self.tokens, part) for part in range(len(self.parts))]


@dataclass(frozen=True)
class Totals:
    """What a summary says about the scores, as opposed to where they came from."""

    slices: list[dict[str, Any]]
    device: str
    scoring_path: str
    unscored: int = 0  # documents

    def warnings(self) -> list[str]:
        altered, cut = (sum(row[count] for row in self.slices) for count in ("altered", "cut"))
        broken = sum(not math.isfinite(row["nll_sum"] or 0) for row in self.slices)
        warnings = {
            f"the tokenizer dropped or rewrote text in {altered:,} documents, which flatters "
            "bits per byte": altered,
            f"{self.unscored:,} documents have no token to score, such as chats whose answers the "
            "template leaves out": self.unscored,
            f"{cut:,} contexts were too long for the window and were cut on the left": cut,
            f"the loss is not finite in {broken:,} slices: the checkpoint is broken": broken,
        }
        return [warning for warning, count in warnings.items() if count]


def write_sums(
    store: Store, evaluation: Evaluation, protocol: Protocol, shards: Sequence[TokenShard]
) -> Totals:
    slices: dict[tuple[str, str, str], dict[str, Any]] = {}
    devices: set[str] = set()
    paths: set[str] = set()
    unscored: list[int] = []

    def sums_of(shard: TokenShard) -> pa.Table:
        labels = store.read(
            table_file("labels", shard.labels), ["language", "domain", "answer"]
        ).to_pydict()
        tokens = store.read(table_file("tokens", shard.tokens))
        scores = pa.concat_tables(map(store.read, shard.score_files(evaluation.scorer)))
        devices.update(scores["device"].unique().to_pylist())
        paths.update(scores["scoring_path"].unique().to_pylist())
        numbers = [
            _slice_number(slices, shard, language, domain)
            for language, domain in zip(labels["language"], labels["domain"], strict=True)
        ]
        columns = document_sums(shard.kind, protocol, labels["answer"], tokens, scores) | {
            "slice": numbers,
            "label_shard": [shard.labels] * len(numbers),
            "token_shard": [shard.tokens] * len(numbers),
            "row": range(len(numbers)),
        }
        nulls = {field.name: pa.nulls(len(numbers), field.type) for field in SCHEMAS["sums"]}
        return pa.table(nulls | columns, SCHEMAS["sums"])

    def row_groups() -> Iterator[pa.Table]:
        waiting: list[pa.Table] = []
        # Slices are numbered as they come, and the corpora's order is no part of the file's name.
        for number, shard in enumerate(sorted(shards, key=lambda shard: shard.corpus), 1):
            waiting.append(sums_of(shard))
            if number == len(shards) or sum(map(len, waiting)) >= _ROW_GROUP_DOCUMENTS:
                group, waiting = pa.concat_tables(waiting), []
                _add_to_slices(list(slices.values()), group)
                unscored.append(pc.equal(group["tokens"], 0).combine_chunks().true_count)
                yield group

    if store.exists(path := table_file("sums", evaluation.content)):
        deque(row_groups(), maxlen=0)  # for the totals only: replacing a file would fail readers
    else:
        store.write(path, row_groups())
    return Totals(
        list(slices.values()), ", ".join(sorted(devices)), ", ".join(sorted(paths)), sum(unscored)
    )


def commit(history: History, evaluation: Evaluation, totals: Totals, **run: Any) -> None:
    """Make `evaluation` the current one. `run` holds the provenance that only the run knows."""
    with history.store.lock("commit"):
        history.refresh()
        if history.is_current(evaluation):
            return
        if history.name_is_taken(evaluation):
            raise NameTakenError(f"other weights are now called {evaluation.checkpoint}")
        revision = history.next_revision(evaluation)
        name = commit_name(evaluation.place, revision, evaluation.content)
        provenance = asdict(evaluation) | run
        provenance |= {
            "evaluation": name,
            "revision": revision,
            "device": totals.device,
            "scoring_path": totals.scoring_path,
            "committed_at": datetime.now(UTC),
        }
        rows = [provenance | row for row in totals.slices]
        history.store.write_rows(table_file("evaluations", name), rows)
        history.refresh()


def _slice_number(
    slices: dict[tuple[str, str, str], dict[str, Any]],
    shard: TokenShard,
    language: str,
    domain: str,
) -> int:
    key = (shard.corpus, language, domain)
    if key not in slices:
        slices[key] = dict.fromkeys(SLICE_TOTALS) | {
            "slice": len(slices),
            "corpus": shard.corpus,
            "kind": shard.kind,
            "encoding": shard.encoding,
            "language": language,
            "domain": domain,
        }
    return int(slices[key]["slice"])


def _add_to_slices(slices: list[dict[str, Any]], sums: pa.Table) -> None:
    counted = {"documents": ("row", "count"), "labelled": ("correct", "count")}
    sources = {total: counted.get(total, (total, "sum")) for total in SLICE_TOTALS}
    grouped = sums.group_by("slice", use_threads=False).aggregate(list(sources.values()))
    for group in grouped.to_pylist():
        row = slices[group["slice"]]
        for total, source in sources.items():
            if (value := group["_".join(source)]) is not None:
                row[total] = (row[total] or 0) + value
