"""Add up token losses per document, and decide which ending each rule picks."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pplflow.config.choices import Kind
from pplflow.scoring.protocols import Protocol
from pplflow.scoring.windows import is_cut
from pplflow.storage.shards import list_sums

_SIZES = ("tokens", "bytes", "words", "nll_sum")


def document_sums(
    kind: Kind, protocol: Protocol, answers: list[int | None], tokens: pa.Table, scores: pa.Table
) -> dict[str, Any]:
    """Columns with one value per document of a shard, from all its token and score rows."""
    scores = scores.sort_by([(name, "ascending") for name in ("row", "ending", "start")])
    firsts = np.flatnonzero(tokens["start"].to_numpy() == 0)

    def per_sequence(per_piece: Any) -> NDArray[Any]:
        return np.add.reduceat(np.asarray(per_piece), firsts)

    sequences = {
        "tokens": per_sequence(list_sums(tokens["scored"]).astype(np.int64)),
        "bytes": per_sequence(tokens["bytes"]),
        "words": per_sequence(tokens["words"]),
        "nll_sum": per_sequence(list_sums(scores["nll"])),
        "altered": tokens["altered"].to_numpy()[firsts],
    }
    if kind in ("text", "chat"):
        return sequences | {"cut": np.zeros(len(firsts), bool)}

    sequences["characters"] = per_sequence(tokens["characters"])
    sequences["length"] = (
        per_sequence(pc.list_value_length(tokens["ids"]))
        + pc.list_value_length(tokens["prefix"]).to_numpy()[firsts]
    )
    sequences["greedy"] = (
        per_sequence(pc.invert(scores["greedy"].fill_null(False)).cast(pa.int32())) == 0
    )
    bounds = np.searchsorted(tokens["row"].to_numpy()[firsts], np.arange(len(answers) + 1))
    items = [
        _item(kind, protocol, answer, {name: all_[start:end] for name, all_ in sequences.items()})
        for answer, start, end in zip(answers, bounds, bounds[1:], strict=False)
    ]
    return {name: [item[name] for item in items] for name in items[0]}


def _item(
    kind: Kind, protocol: Protocol, answer: int | None, endings: dict[str, NDArray[Any]]
) -> dict[str, Any]:
    nll = endings["nll_sum"]
    if kind == "completion":
        answer = 0
        item: dict[str, Any] = {"correct": bool(endings["greedy"][0] and np.isfinite(nll[0]))}
    else:
        item = {}
        rules: dict[str, Any] = {"": 1, "_norm": endings["characters"], "_ppl": endings["tokens"]}
        for rule, divisor in rules.items():
            prediction = sole_lowest(nll / np.maximum(divisor, 1))
            item[f"prediction{rule}"] = prediction
            item[f"correct{rule}"] = None if answer is None else prediction == answer
    return item | {
        **{name: None if answer is None else endings[name][answer] for name in _SIZES},
        "altered": bool(endings["altered"].any()),
        "cut": is_cut(int(endings["length"].max()), protocol),
        "ending_nll": nll,
        "ending_tokens": endings["tokens"],
    }


def sole_lowest(losses: NDArray[np.float64]) -> int | None:
    """The index of the lowest loss. A tie has no winner, and neither has a field with a NaN."""
    (lowest,) = np.nonzero(losses == losses.min())
    return int(lowest[0]) if len(lowest) == 1 else None
