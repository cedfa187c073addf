"""Why a slice changed between two checkpoints: which documents, which tokens, which passages."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pplflow.analysis.losses import LossReader, TokenLosses
from pplflow.analysis.pairing import Pairs, pair
from pplflow.analysis.scored import Scored, Slice
from pplflow.analysis.statistics import Floats, Indices, sums_by
from pplflow.storage.store import Store

PASSAGE_TOKENS = 32
_SHOWN = 5
# Token losses are read for the documents that changed most, up to this many tokens.
_MOST_TOKENS = 5_000_000


@dataclass(frozen=True)
class DocumentChange:
    doc_id: str
    change: float  # of its summed loss, in nats
    share: float  # of the slice's net change


@dataclass(frozen=True)
class TokenTypeChange:
    token: str
    count: int
    change: float  # of the summed loss of all its occurrences
    share: float


@dataclass(frozen=True)
class Piece:
    """A token, or as many as it takes to make whole characters, with their summed losses."""

    text: str
    before: float | None  # None where it is only context
    after: float | None


@dataclass(frozen=True)
class Passage:
    doc_id: str
    position: int  # of its first token
    change: float
    pieces: tuple[Piece, ...]

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


@dataclass(frozen=True)
class Explanation:
    slice: Slice
    shared_documents: int
    worse_documents: int
    documents: Sequence[DocumentChange]  # those that carry the net change, whichever way it went
    token_types: Sequence[TokenTypeChange] = ()
    passages: Sequence[Passage] = ()  # those that got worse most
    note: str | None = None  # what is missing, and why


def explain_slices(
    store: str, baseline: Scored, candidate: Scored, slices: Sequence[Slice]
) -> list[Explanation]:
    """For two commits of one `VerdictHistory`, such as an incident's last good and its worst."""
    pairs = pair(LossReader(Store.open(store)), [baseline], candidate, any_tokens=True)
    return [explain(pairs, labels) for labels in slices]


@np.errstate(invalid="ignore", divide="ignore")
def explain(pairs: Pairs, labels: Slice) -> Explanation:
    reader, (baseline,), candidate = pairs.reader, pairs.baselines, pairs.candidate
    own = pairs.slice_ids == candidate.all_slices.index(labels)
    own = np.flatnonzero(own & (pairs.units[:, 0] > 0))
    if not len(own):
        return Explanation(labels, 0, 0, (), note="the two share no document of this slice")
    changes = pairs.differences[own, 0]
    total = changes.sum()
    direction = -1 if total < 0 else 1
    top = _largest(changes * direction)
    names = reader.labels(candidate, pairs.rows[own[top]], "doc_id") if len(top) else []
    documents = [
        DocumentChange(name, float(changes[at]), float(changes[at] / total))
        for name, at in zip(names, top, strict=True)
    ]
    found = (labels, len(own), int(np.count_nonzero(~(changes <= 0))), documents)
    if not candidate.same_tokens(baseline, labels.corpus):
        return Explanation(*found, note="the tokenizers or protocols differ, so tokens do not pair")

    by_size = own[np.argsort(-np.nan_to_num(np.abs(changes), nan=np.inf), kind="stable")]
    count = np.searchsorted(np.cumsum(pairs.units[by_size, 0]), _MOST_TOKENS) + 1
    read = np.sort(by_size[:count])
    before = reader.tokens(baseline, pairs.baseline_rows[0][read])
    after = reader.tokens(candidate, pairs.rows[read])
    if before is None or after is None:
        pruned = (candidate if after is None else baseline).checkpoint
        return Explanation(*found, note=f"the token losses of {pruned} have been pruned")

    by_token = after.nll - before.nll
    by_type, counts = sums_by(after.ids, by_token), sums_by(after.ids, after.scored)
    top = _largest(by_type * direction)
    token_types = [
        TokenTypeChange(
            raw.decode(errors="backslashreplace"),
            int(counts[at]),
            float(by_type[at]),
            float(by_type[at] / total),
        )
        for raw, at in zip(reader.token_bytes(candidate, top), top, strict=True)
    ]
    passages = [
        _passage(pairs, pairs.rows[read], before, after, span)
        for span in _worst_spans(by_token, after.owners)
    ]
    note = f"tokens are those of the {count:,} documents that changed most"
    return Explanation(*found, token_types, passages, note if count < len(own) else None)


def _largest(values: Floats) -> Indices:
    """The few largest above zero. NaN is larger than any."""
    ranked = np.nan_to_num(values, nan=np.inf)
    top = np.argsort(-ranked, kind="stable")[:_SHOWN]
    return top[ranked[top] > 0]


def _worst_spans(changes: Floats, owners: Indices) -> list[range]:
    """Runs of tokens within a document. They lie in different documents where there are enough."""
    # One NaN would spoil every later running sum.
    running = np.concatenate([[0], np.cumsum(np.nan_to_num(changes, nan=1e6).clip(-1e6, 1e6))])
    sizes = np.bincount(owners)
    last = np.cumsum(sizes)[owners]
    starts = np.arange(len(changes))
    ends = np.minimum(starts + PASSAGE_TOKENS, last)
    whole = ends - starts == np.minimum(sizes[owners], PASSAGE_TOKENS)
    gains = np.where(whole, running[ends] - running[starts], 0)
    spans: list[range] = []
    while len(spans) < _SHOWN and gains[start := int(gains.argmax())] > 0:
        spans.append(range(start, ends[start]))
        overlapping = (ends > start) & (starts < ends[start])
        gains[owners == owners[start] if len(sizes) >= _SHOWN else overlapping] = 0
    return spans


def _passage(
    pairs: Pairs, rows: Indices, before: TokenLosses, after: TokenLosses, span: range
) -> Passage:
    owner = after.owners[span.start]
    first, end = np.searchsorted(after.owners, [owner, owner + 1])

    def bytes_of(at: int) -> bytes:
        return pairs.reader.token_bytes(pairs.candidate, after.ids[at : at + 1])[0]

    def cuts_a_character(at: int) -> bool:
        return bool(first < at < end) and b"\x80" <= bytes_of(at) < b"\xc0"

    start, stop = span.start, span.stop
    while cuts_a_character(start):
        start -= 1
    while cuts_a_character(stop):
        stop += 1
    pieces, opened, text = [], start, ""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for at in range(start, stop):
        text += decoder.decode(bytes_of(at), final=at == stop - 1)
        if not decoder.getstate()[0]:
            part = slice(opened, at + 1)
            scored = after.scored[part].any()
            losses = (float(side.nll[part].sum()) if scored else None for side in (before, after))
            pieces.append(Piece(text, *losses))
            opened, text = at + 1, ""
    (doc_id,) = pairs.reader.labels(pairs.candidate, rows[[owner]], "doc_id")
    change = (after.nll[start:stop] - before.nll[start:stop]).sum()
    return Passage(doc_id, int(start - first), float(change), tuple(pieces))
