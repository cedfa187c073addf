"""What a store keeps about a series beside its losses: failures and the training log."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from pplflow.storage.connection import connect
from pplflow.storage.keys import key_of
from pplflow.storage.layout import table_file
from pplflow.storage.store import Store


def record_failure(store: Store, **failure: Any) -> None:
    """Failing the same way night after night leaves one record."""
    key = key_of([failure[name] for name in ("series", "checkpoint", "suite", "error")])
    store.write_rows(table_file("failures", key), [failure])


def record_log(
    store: Store, series: str, entries: Sequence[tuple[int, str, float]], written_at: datetime
) -> None:
    """Store the (step, name, value) entries that are news: each checkpoint repeats the past."""
    if not entries:
        return
    logged = pa.table(list(zip(*entries, strict=True)), names=["step", "name", "value"])
    with connect(store.location) as connection:
        known = connection.sql(
            "FROM training_log WHERE series = $series", params={"series": series}
        )
        news = connection.from_arrow(logged).except_(known.select("step, name, value")).fetchall()
    if news:
        rows = [
            {"series": series, "step": step, "name": name, "value": value, "written_at": written_at}
            for step, name, value in sorted(news)
        ]
        store.write_rows(table_file("logs", key_of(series, entries, str(written_at))), rows)
