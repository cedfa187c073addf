"""The tables that end a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pplflow.analysis.queries import run_query
from pplflow.analysis.wording import level_text
from pplflow.storage.connection import connect
from pplflow.storage.history import Evaluation

_COUNTS = {"documents", "items", "tokens"}
_LEVELS = {"ppl", "item_ppl", "bpb", "acc", "acc_norm", "acc_ppl"}


@dataclass(frozen=True)
class ResultTable:
    title: str
    rows: list[dict[str, Any]]

    def as_text(self) -> list[dict[str, str]]:
        return [{name: _cell(name, value) for name, value in row.items()} for row in self.rows]


def _cell(name: str, value: Any) -> str:
    if name in _LEVELS:
        return level_text(name.removeprefix("item_"), value)
    return "" if value is None else format(value, ",d" if name in _COUNTS else "")


def result_tables(store: str, evaluations: Sequence[Evaluation]) -> list[ResultTable]:
    """Every checkpoint overall, and the newest of each series per language and domain."""
    in_order = sorted(evaluations, key=lambda evaluation: evaluation.step or 0)
    newest = list({evaluation.series: evaluation for evaluation in in_order}.values())
    # Perplexities of different setups do not compare; bits per byte nearly do.
    hidden = ["window"] if len({evaluation.setup for evaluation in evaluations}) == 1 else []
    sections = {
        "Per language and domain": ("results_by_slice", newest),
        "Endings and completions": ("results_accuracy", evaluations),
        "Per checkpoint": ("results_by_checkpoint", evaluations),
    }
    tables = []
    with connect(store) as connection:
        for title, (query, shown) in sections.items():
            rows = run_query(connection, query, contents=[e.content for e in shown])
            rows = [{k: v for k, v in row.items() if k not in hidden} for row in rows]
            if rows:
                tables.append(ResultTable(title, rows))
    return tables
