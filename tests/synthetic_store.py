"""Write a real store from given losses, with no model.

news = Corpus("news", documents("en", 30) + documents("es", 30))
store = SyntheticStore(folder)
store.add(100, {news: sums})          # a float per document: as if token losses were pruned
store.add(200, {news: token_losses})  # an array per document, as long as `news.tokens` says
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from pplflow.corpora.documents import Document
from pplflow.storage.keys import commit_name, key_of
from pplflow.storage.layout import score_file, table_file
from pplflow.storage.records import record_failure
from pplflow.storage.schemas import SCHEMAS
from pplflow.storage.shards import vocabulary_table, write_documents
from pplflow.storage.store import Store

START = datetime(2025, 1, 1, tzinfo=UTC)
TOKENIZERS = {"words": re.compile(rb" ?\S+|\s"), "bytes": re.compile(rb".", re.DOTALL)}
WORDS = re.findall(r"\w+", "the of river city light runs over under a slow green stone and sings")


def documents(language, count, *, domain="web", words=20, first=0):
    """Documents of made-up text. The same number always gives the same document."""

    def document(number):
        name = f"{language}-{domain}-{number}"
        text = " ".join([name, *np.random.default_rng(number).choice(WORDS, words - 1)])
        return Document(text, name, language, domain)

    return [document(number) for number in range(first, first + count)]


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    documents: Sequence[Document]
    kind: str = "text"
    tokenizer: str = "words"  # or "bytes", which cuts characters apart
    sizes: tuple | None = None  # tokens and bytes per document, where the text only stands in

    @cached_property
    def pieces(self):
        return [TOKENIZERS[self.tokenizer].findall(d.text.encode()) for d in self.documents]

    @cached_property
    def tokens(self):
        return np.array(self.sizes[0] if self.sizes else [len(p) for p in self.pieces])

    @cached_property
    def bytes(self):
        return np.array(self.sizes[1] if self.sizes else [len(b"".join(p)) for p in self.pieces])

    @cached_property
    def words(self):
        return np.array([len(document.text.split()) for document in self.documents])

    @cached_property
    def slices(self):
        """The (language, domain) of each slice, and each document's number among them."""
        labels = [(document.language, document.domain) for document in self.documents]
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        return list(numbers), np.array([numbers[label] for label in labels])


class _UnsyncedStore(Store):
    """Waiting for the disk would take nine tenths of the time."""

    def write_bytes(self, path, data):
        target = Path(self.url(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)


class SyntheticStore:
    """Each `add` or `fail` happens a day after the one before, unless it is given times."""

    def __init__(self, location):
        self.store = _UnsyncedStore.create(location)
        self.location = self.store.location
        self.now = START
        self._shards = {}
        self._vocabularies = {name: {} for name in TOKENIZERS}
        self._revisions = {}

    def add(
        self, step, losses, *, correct=None, series="run", suite="suite", window=1024, **provenance
    ):
        """Commit one evaluation, and return its checkpoint's name.

        `losses` and `correct` map corpora to a value per document; None marks an unlabelled item.
        `provenance` sets any other column, such as `checkpoint`, `written_at` or `committed_at`.
        """
        self.now += timedelta(days=1)
        checkpoint = provenance.pop("checkpoint", f"{series}/checkpoint-{step}")
        protocol = f"sliding window={window} stride={window // 2} float32"
        place = (series, checkpoint, suite, protocol)
        revision = self._revisions[place] = self._revisions.get(place, -1) + 1
        content, scorer = key_of(place, revision, "content"), key_of(place, revision, "scorer")
        slices, sums = [], []
        for corpus, values in losses.items():
            columns = self._sums(corpus, values, (correct or {}).get(corpus), scorer)
            sums.append(columns | {"slice": corpus.slices[1] + len(slices)})
            slices += _slice_rows(corpus, columns, first=len(slices))
        self.store.write(table_file("sums", content), [_sums_table(sums)])
        shared = {
            "evaluation": commit_name(place, revision, content),
            "content": content,
            "revision": revision,
            "series": series,
            "checkpoint": checkpoint,
            "step": step,
            "suite": suite,
            "protocol": protocol,
            "setup": key_of(protocol, [(c.name, self._shard(c)) for c in losses]),
            "weights": key_of(checkpoint),
            "tokenizer": key_of(next(iter(losses)).tokenizer),
            "scorer": scorer,
            "window_length": window,
            "stride": window // 2,
            "dtype": "float32",
            "temperature": 1.0,
            "source": checkpoint,
            "series_origin": series,
            "suite_origin": suite,
            "device": "cpu",
            "scoring_path": "plain",
            "versions": "{}",
            "empty_documents": 0,
            "new_tokens": sum(row["tokens"] or 0 for row in slices),
            "written_at": self.now - timedelta(hours=1),
            "started_at": self.now,
            "committed_at": self.now,
        } | provenance
        rows = [shared | row for row in slices]
        self.store.write_rows(table_file("evaluations", shared["evaluation"]), rows)
        return checkpoint

    def fail(self, step, error, *, series="run", suite="suite", **columns):
        self.now += timedelta(days=1)
        name = f"{series}/checkpoint-{step}"
        failure = {"series": series, "checkpoint": name, "step": step, "suite": suite}
        times = {"written_at": self.now - timedelta(hours=1), "failed_at": self.now}
        record_failure(self.store, **failure | times | {"source": name, "error": error} | columns)

    def _shard(self, corpus):
        """The keys of the corpus's label shard and token shard."""
        if corpus not in self._shards:
            shard = write_documents(self.store, corpus.kind, corpus.documents)
            tokens = key_of(shard.texts, corpus.tokenizer)
            vocabulary = self._vocabularies[corpus.tokenizer]
            rows = [
                {
                    "row": row,
                    "ending": 0,
                    "start": 0,
                    "prefix": [],
                    "prefix_repeats": False,
                    "ids": [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces],
                    "scored": [True] * len(pieces),
                    "bytes": corpus.bytes[row],
                    "words": corpus.words[row],
                    "characters": 0,
                    "altered": False,
                }
                for row, pieces in enumerate(corpus.pieces)
            ]
            self.store.write_rows(table_file("tokens", tokens), rows)
            path = table_file("vocabularies", key_of(corpus.tokenizer))
            self.store.write(path, [vocabulary_table(list(vocabulary))])
            self._shards[corpus] = shard.labels, tokens
        return self._shards[corpus]

    def _sums(self, corpus, values, correct, scorer):
        labels, tokens = self._shard(corpus)
        count = len(corpus.documents)
        rows = np.arange(count, dtype=np.int32)
        if np.ndim(values[0]):
            nll = np.concatenate(values).astype(np.float32)
            offsets = np.cumsum([0, *corpus.tokens], dtype=np.int32)
            scores = {
                "row": rows,
                "ending": rows * 0,
                "start": rows * 0,
                "nll": pa.ListArray.from_arrays(offsets, nll),
                "greedy": pa.nulls(count, pa.bool_()),
                "device": pa.repeat("cpu", count),
                "scoring_path": pa.repeat("plain", count),
            }
            self.store.write(score_file(scorer, tokens, 0), [pa.table(scores, SCHEMAS["scores"])])
            values = np.add.reduceat(nll.astype(np.float64), offsets[:-1])
        sizes = {"tokens": corpus.tokens, "bytes": corpus.bytes, "words": corpus.words}
        unlabelled = np.array([value is None for value in values])
        columns = sizes | {"nll_sum": np.array(values, float)}
        columns = {name: np.ma.array(column, mask=unlabelled) for name, column in columns.items()}
        flags = np.ma.array(
            np.array(0 if correct is None else correct, bool) & ~unlabelled, mask=unlabelled
        )
        names = {"choice": ("correct", "correct_norm", "correct_ppl"), "completion": ("correct",)}
        return (
            columns
            | dict.fromkeys(names.get(corpus.kind, ()), flags)
            | {"label_shard": [labels] * count, "token_shard": [tokens] * count, "row": rows}
            | dict.fromkeys(("altered", "cut"), np.zeros(count, bool))
        )


def _slice_rows(corpus, columns, first):
    labels, numbers = corpus.slices
    labelled = np.bincount(numbers, ~columns["nll_sum"].mask).astype(int).tolist()
    totals = {}
    for name, column in columns.items():
        if np.ma.isMaskedArray(column):
            sums = np.bincount(numbers, column.filled(0))
            sums = (sums if name == "nll_sum" else sums.astype(int)).tolist()
            totals[name] = [total if n else None for total, n in zip(sums, labelled, strict=True)]
    totals["documents"] = np.bincount(numbers).tolist()
    totals["labelled"] = labelled if "correct" in columns else [0] * len(labels)
    shared = {"corpus": corpus.name, "kind": corpus.kind, "encoding": key_of(corpus.tokenizer)}
    return [
        shared
        | {"slice": first + number, "language": language, "domain": domain, "altered": 0, "cut": 0}
        | {name: column[number] for name, column in totals.items()}
        for number, (language, domain) in enumerate(labels)
    ]


def _sums_table(corpora):
    def column(field):
        parts = [
            pa.array(columns[field.name], field.type)
            if field.name in columns
            else pa.nulls(len(columns["row"]), field.type)
            for columns in corpora
        ]
        return pa.concat_arrays(parts)

    return pa.table([column(field) for field in SCHEMAS["sums"]], schema=SCHEMAS["sums"])
