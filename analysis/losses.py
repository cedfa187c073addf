"""Read a commit's losses, per document and per token, straight from the files that hold them.

The views would list every score file of the store first, once per question.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pplflow.analysis.scored import FLAGS, Scored, totals_and_units
from pplflow.analysis.statistics import Floats, Indices
from pplflow.storage.layout import PIECE_TOKENS, score_file, table_file
from pplflow.storage.store import Store, StoreError

_SUMS = ["slice", "label_shard", "token_shard", "row", "tokens", "bytes", "nll_sum", *FLAGS]
_PIECE_ORDER = [(name, "ascending") for name in ("row", "ending", "start")]


@dataclass(frozen=True)
class Documents:
    keys: Indices  # equal for the same document in another commit
    slice_ids: Indices
    totals: Floats  # documents x metrics
    units: Floats
    bytes: Floats
    sums: pa.Table


@dataclass(frozen=True)
class TokenLosses:
    """Some documents' tokens, end to end. Of an item with endings, the right one's sequence."""

    ids: NDArray[np.int32]
    nll: Floats  # 0 where a token is not scored
    scored: NDArray[np.bool_]
    owners: Indices  # each token's place among the documents asked for, ascending


class LossReader:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._keys: dict[tuple[Any, ...], int] = {}
        self.documents = lru_cache(16)(self._read_documents)
        self._shard_keys = cache(self._read_shard_keys)
        self._file = lru_cache(16)(store.read)

    def has_documents(self, commit: Scored) -> bool:
        """A superseded commit may have been pruned down to its totals."""
        return self.store.exists(table_file("sums", commit.content))

    def labels(self, commit: Scored, documents: Indices, column: str) -> list[Any]:
        """A column of the `labels` table, for these rows of the commit's documents."""
        values = np.empty(len(documents), object)
        for places, rows, shard, _ in self._by_shard(commit, documents):
            values[places] = self._file(table_file("labels", shard))[column].take(rows).to_pylist()
        return list(values)

    def tokens(self, commit: Scored, documents: Indices) -> TokenLosses | None:
        """None if the token losses have been pruned."""
        pieces, owners = [], []
        for places, rows, labels, shard in self._by_shard(commit, documents):
            if (table := self._pieces(commit.scorer, shard)) is None:
                return None
            answers = self._file(table_file("labels", labels))["answer"].fill_null(0).to_numpy()
            place_of = np.full(len(answers), -1)
            place_of[rows] = places
            row = table["row"].to_numpy()
            wanted = (place_of[row] >= 0) & (table["ending"].to_numpy() == answers[row])
            pieces.append(table.filter(wanted))
            owners.append(place_of[row[wanted]])
        order = np.argsort(np.concatenate(owners), kind="stable")
        table = pa.concat_tables(pieces).take(order)
        ids, nll = table["ids"].combine_chunks(), table["nll"].combine_chunks().flatten()
        return TokenLosses(
            ids.flatten().to_numpy(),
            nll.fill_null(0).to_numpy().astype(np.float64),
            nll.is_valid().to_numpy(zero_copy_only=False),
            np.concatenate(owners)[order][ids.value_parent_indices().to_numpy()],
        )

    def token_bytes(self, commit: Scored, ids: NDArray[np.integer]) -> list[bytes]:
        vocabulary = self._file(table_file("vocabularies", commit.tokenizer))
        return list(vocabulary["token_bytes"].take(ids).to_pylist())

    def _pieces(self, scorer: str, shard: str) -> pa.Table | None:
        if not self.store.exists(path := table_file("tokens", shard)):
            return None
        tokens = self._file(path)
        parts = np.unique(tokens["start"].to_numpy() // PIECE_TOKENS)
        paths = [score_file(scorer, shard, part) for part in parts]
        if not all(map(self.store.exists, paths)):
            return None
        scores = pa.concat_tables(map(self._file, paths)).sort_by(_PIECE_ORDER)
        return tokens.select(["row", "ending", "ids"]).append_column("nll", scores["nll"])

    def _by_shard(
        self, commit: Scored, documents: Indices
    ) -> Iterator[tuple[Indices, Indices, str, str]]:
        """Per shard: places in `documents`, their rows, and the keys of its labels and tokens."""
        sums = self.documents(commit).sums.take(documents)
        labels, tokens, rows = sums["label_shard"], sums["token_shard"], sums["row"].to_numpy()
        shards = labels.combine_chunks().dictionary_encode().indices.to_numpy()
        order = np.argsort(shards, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            yield places, rows[places], labels[places[0]].as_py(), tokens[places[0]].as_py()

    def _read_documents(self, commit: Scored) -> Documents:
        sums = self.store.read(table_file("sums", commit.content), _SUMS)
        if len(sums) != commit.documents.sum():
            raise StoreError(f"{commit.checkpoint} has the wrong sums: run `pplflow store verify`")
        slice_ids = commit.slice_ids[sums["slice"].to_numpy()]
        keys = [
            self._shard_keys(
                commit.all_slices[slice_ids[first]].corpus, sums["label_shard"][first].as_py()
            )
            for first in np.flatnonzero(sums["row"].to_numpy() == 0)
        ]
        sizes = np.asarray(sums["bytes"].fill_null(0), np.float64)
        return Documents(np.concatenate(keys), slice_ids, *totals_and_units(sums, 1), sizes, sums)

    def _read_shard_keys(self, corpus: str, shard: str) -> Indices:
        # With another right answer, an item's loss is that of another ending.
        labels = self.store.read(table_file("labels", shard), ["text_hash", "occurrence", "answer"])
        identities = zip(*labels.to_pydict().values(), strict=True)
        return np.array(
            [self._keys.setdefault((corpus, *key), len(self._keys)) for key in identities], np.intp
        )
