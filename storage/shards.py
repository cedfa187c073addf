"""Documents, token sequences and losses as the store's tables, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pplflow.config.choices import Kind
from pplflow.corpora.documents import Document
from pplflow.scoring.sequences import Encoded, Losses, TokenSequence
from pplflow.storage.keys import key_of
from pplflow.storage.layout import PIECE_TOKENS, table_file
from pplflow.storage.schemas import SCHEMAS
from pplflow.storage.store import Store


@dataclass(frozen=True)
class DocumentShard:
    """Labels lie apart from texts, so that relabelling tokenizes and scores nothing again."""

    texts: str
    labels: str
    figures: str  # fingerprints the texts with the labels that decide a figure
    documents: int


@dataclass(frozen=True)
class Piece:
    """A row of a token shard, as its whole sequence with only that row's tokens to be scored."""

    row: int
    ending: int
    start: int
    sequence: TokenSequence

    @property
    def scored(self) -> NDArray[np.bool_]:
        return self.sequence.scored[self.start : self.start + PIECE_TOKENS]


def write_documents(store: Store, kind: Kind, documents: Sequence[Document]) -> DocumentShard:
    rows = range(len(documents))
    hashes = [document.fingerprint for document in documents]
    texts = key_of(kind, hashes)
    labels = {
        name: [getattr(document, name) for document in documents]
        for name in ("doc_id", "language", "domain", "category", "meta", "answer", "occurrence")
    }
    shard = DocumentShard(
        texts=texts,
        labels=key_of(texts, labels),
        figures=key_of(texts, labels["language"], labels["domain"], labels["answer"]),
        documents=len(documents),
    )
    contents: dict[str, dict[str, Any]] = {
        "texts": {
            "text": [document.text for document in documents],
            "endings": [document.endings for document in documents],
        },
        "labels": labels | {"text_shard": [texts] * len(documents), "text_hash": hashes},
    }
    for table, columns in contents.items():
        if not store.exists(path := table_file(table, getattr(shard, table))):
            store.write(path, [pa.table({"row": rows} | columns, SCHEMAS[table])])
    return shard


def token_table(encoded: Sequence[Sequence[Encoded]], endings: Sequence[Sequence[str]]) -> pa.Table:
    pieces = [
        (row, ending, start, whole)
        for row, sequences in enumerate(encoded)
        for ending, whole in enumerate(sequences)
        for start in range(0, len(whole.sequence.ids) or 1, PIECE_TOKENS)
    ]
    rows, ending_numbers, starts, wholes = zip(*pieces, strict=True)
    offsets = _offsets(
        [min(len(whole.sequence.ids) - at, PIECE_TOKENS) for *_, at, whole in pieces]
    )
    sequences = [whole.sequence for document in encoded for whole in document]
    columns = {
        "row": rows,
        "ending": ending_numbers,
        "start": starts,
        "prefix": [whole.sequence.prefix for whole in wholes],
        "prefix_repeats": [whole.sequence.prefix_repeats for whole in wholes],
        "ids": pa.ListArray.from_arrays(offsets, np.concatenate([s.ids for s in sequences])),
        "scored": pa.ListArray.from_arrays(offsets, np.concatenate([s.scored for s in sequences])),
        "bytes": [0 if start else whole.bytes for *_, start, whole in pieces],
        "words": [0 if start else whole.words for *_, start, whole in pieces],
        "characters": [
            len(endings[row][ending].removeprefix(" ")) if endings[row] and not start else 0
            for row, ending, start, _ in pieces
        ],
        "altered": [whole.altered for whole in wholes],
    }
    return pa.table(columns, SCHEMAS["tokens"])


def scored_per_part(tokens: pa.Table) -> list[int]:
    """How many tokens each scoring task of a token shard has."""
    parts = tokens["start"].to_numpy() // PIECE_TOKENS
    return [int(count) for count in np.bincount(parts, list_sums(tokens["scored"]))]


def pieces_of(tokens: pa.Table, part: int) -> list[Piece]:
    """The rows of one part. Windows reach back into earlier parts, so each gets all its ids."""
    ids, offsets = _flat(tokens["ids"])
    scored, _ = _flat(tokens["scored"])
    rows = tokens.select(["row", "ending", "prefix", "prefix_repeats"]).to_pylist()
    pieces = []
    for (row, ending), group in groupby(
        range(len(rows)), key=lambda index: (rows[index]["row"], rows[index]["ending"])
    ):
        indices = list(group)
        if part < len(indices):
            whole = slice(offsets[indices[0]], offsets[indices[-1] + 1])
            own = slice(part * PIECE_TOKENS, (part + 1) * PIECE_TOKENS)
            mask = np.zeros_like(scored[whole])
            mask[own] = scored[whole][own]
            first = rows[indices[0]]
            sequence = TokenSequence((*first["prefix"],), ids[whole], mask, first["prefix_repeats"])
            pieces.append(Piece(row, ending, own.start, sequence))
    return pieces


def score_table(
    pieces: Sequence[Piece], losses: Sequence[Losses], device: str, scoring_path: str
) -> pa.Table:
    scored = np.concatenate([piece.scored for piece in pieces])
    nll = np.zeros(len(scored), np.float32)
    nll[scored] = np.concatenate([loss.nll for loss in losses])
    columns = {
        "row": [piece.row for piece in pieces],
        "ending": [piece.ending for piece in pieces],
        "start": [piece.start for piece in pieces],
        "nll": pa.ListArray.from_arrays(
            _offsets([len(piece.scored) for piece in pieces]), pa.array(nll, mask=~scored)
        ),
        "greedy": [None if loss.greedy is None else bool(loss.greedy.all()) for loss in losses],
        "device": [device] * len(pieces),
        "scoring_path": [scoring_path] * len(pieces),
    }
    return pa.table(columns, SCHEMAS["scores"])


def vocabulary_table(token_bytes: Sequence[bytes]) -> pa.Table:
    columns = {
        "token_id": range(len(token_bytes)),
        "token": [token.decode(errors="backslashreplace") for token in token_bytes],
        "token_bytes": token_bytes,
    }
    return pa.table(columns, SCHEMAS["vocabularies"])


def list_sums(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Each list's sum in float64. Nulls add nothing, and a NaN stays in its own row."""
    lists = column.combine_chunks()
    values = lists.flatten().cast(pa.float64()).fill_null(0).to_numpy()
    sums = np.bincount(lists.value_parent_indices().to_numpy(), values, minlength=len(lists))
    return sums.astype(np.float64, copy=False)


def _flat(column: pa.ChunkedArray) -> tuple[NDArray[Any], list[int]]:
    lists = column.combine_chunks()
    return lists.values.to_numpy(zero_copy_only=False), lists.offsets.to_pylist()


def _offsets(lengths: Sequence[int]) -> pa.Array:
    return pa.array(np.cumsum([0, *lengths]), pa.int32())
