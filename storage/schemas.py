"""The columns of every table. This is the store's format: see docs/store.md before changing it."""

import pyarrow as pa

_TEXT = pa.string()
_INDEX = pa.int32()
_COUNT = pa.int64()
_SUM = pa.float64()
_FLAG = pa.bool_()
_TIME = pa.timestamp("us", tz="UTC")

# The same in every row of a commit's file.
PROVENANCE = {
    "evaluation": _TEXT,  # names this commit
    "content": _TEXT,  # equal for commits that say the same
    "revision": _INDEX,  # the highest is current, per checkpoint, suite and protocol
    "series": _TEXT,
    "checkpoint": _TEXT,
    "step": _COUNT,
    "suite": _TEXT,
    "protocol": _TEXT,
    "setup": _TEXT,
    "weights": _TEXT,
    "tokenizer": _TEXT,
    "scorer": _TEXT,  # the folder of its score shards
    "window_length": _INDEX,
    "stride": _INDEX,
    "dtype": _TEXT,
    "temperature": _SUM,
    "sample_size": _COUNT,
    "source": _TEXT,
    "hub_revision": _TEXT,
    "series_origin": _TEXT,
    "suite_origin": _TEXT,
    "device": _TEXT,
    "scoring_path": _TEXT,
    "versions": _TEXT,
    "empty_documents": _COUNT,
    "new_tokens": _COUNT,  # scored for this commit, rather than found in the store
    "written_at": _TIME,  # of the weights
    "started_at": _TIME,
    "committed_at": _TIME,
}

SLICE_LABELS = {
    "slice": _INDEX,
    "corpus": _TEXT,
    "kind": _TEXT,
    "encoding": _TEXT,  # fingerprints how the corpus became tokens
    "language": _TEXT,
    "domain": _TEXT,
}

SLICE_TOTALS = {
    "documents": _COUNT,
    "tokens": _COUNT,
    "bytes": _COUNT,
    "words": _COUNT,
    "nll_sum": _SUM,
    "altered": _COUNT,
    "cut": _COUNT,
    "labelled": _COUNT,
    "correct": _COUNT,
    "correct_norm": _COUNT,
    "correct_ppl": _COUNT,
}

SCHEMAS = {
    "texts": pa.schema({"row": _INDEX, "text": _TEXT, "endings": pa.list_(_TEXT)}),
    "labels": pa.schema(
        {
            "text_shard": _TEXT,
            "row": _INDEX,
            "doc_id": _TEXT,
            "language": _TEXT,
            "domain": _TEXT,
            "category": _TEXT,
            "meta": _TEXT,
            "answer": _INDEX,
            "text_hash": _TEXT,
            "occurrence": _COUNT,
        }
    ),
    # A row is a piece of one token sequence. The first piece carries the sequence's sizes.
    "tokens": pa.schema(
        {
            "row": _INDEX,
            "ending": _INDEX,
            "start": _INDEX,
            "prefix": pa.list_(_INDEX),
            "prefix_repeats": _FLAG,
            "ids": pa.list_(_INDEX),
            "scored": pa.list_(_FLAG),
            "bytes": _COUNT,
            "words": _COUNT,
            "characters": _COUNT,  # of an ending, without the space that joins it
            "altered": _FLAG,
        }
    ),
    "vocabularies": pa.schema({"token_id": _INDEX, "token": _TEXT, "token_bytes": pa.binary()}),
    # Row for row like a part of a token shard. `nll` is null where a token is not scored.
    "scores": pa.schema(
        {
            "row": _INDEX,
            "ending": _INDEX,
            "start": _INDEX,
            "nll": pa.list_(pa.float32()),
            "greedy": _FLAG,
            "device": _TEXT,
            "scoring_path": _TEXT,
        }
    ),
    # One row per document. With several endings, the totals are the right one's.
    "sums": pa.schema(
        {
            "slice": _INDEX,
            "label_shard": _TEXT,
            "token_shard": _TEXT,
            "row": _INDEX,
            "tokens": _COUNT,
            "bytes": _COUNT,
            "words": _COUNT,
            "nll_sum": _SUM,
            "altered": _FLAG,
            "cut": _FLAG,
            "ending_nll": pa.list_(_SUM),
            "ending_tokens": pa.list_(_COUNT),
            "prediction": _INDEX,
            "prediction_norm": _INDEX,
            "prediction_ppl": _INDEX,
            "correct": _FLAG,
            "correct_norm": _FLAG,
            "correct_ppl": _FLAG,
        }
    ),
    "evaluations": pa.schema(PROVENANCE | SLICE_LABELS | SLICE_TOTALS),
    "failures": pa.schema(
        {
            "series": _TEXT,
            "checkpoint": _TEXT,
            "step": _COUNT,
            "suite": _TEXT,
            "source": _TEXT,
            "error": _TEXT,
            "written_at": _TIME,
            "failed_at": _TIME,
        }
    ),
    "logs": pa.schema(
        {"series": _TEXT, "step": _COUNT, "name": _TEXT, "value": _SUM, "written_at": _TIME}
    ),
    # Commits whose token losses were given up on purpose.
    "pruned": pa.schema({"evaluation": _TEXT, "pruned_at": _TIME}),
    "verdicts": pa.schema(
        {
            "series": _TEXT,
            "checkpoint": _TEXT,
            "step": _COUNT,
            "suite": _TEXT,
            "protocol": _TEXT,
            "setup": _TEXT,
            "evaluation": _TEXT,
            "corpus": _TEXT,
            "language": _TEXT,
            "domain": _TEXT,
            "metric": _TEXT,
            "verdict": _TEXT,
            "reason": _TEXT,
            "change": _SUM,
            "detectable": _SUM,
            "last_good": _TEXT,
            "last_good_step": _COUNT,
            "judged_at": _TIME,
        }
    ),
}
