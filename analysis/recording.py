"""Keep verdicts in the store, where the view `verdicts` shows them."""

from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from pplflow.analysis.check import SeriesCheck
from pplflow.analysis.queries import query_text
from pplflow.analysis.rule import Reason
from pplflow.storage.connection import connect
from pplflow.storage.keys import key_of
from pplflow.storage.layout import table_file
from pplflow.storage.schemas import SCHEMAS
from pplflow.storage.store import Store

_SCHEMA = SCHEMAS["verdicts"]


def record_verdicts(store: Store, checks: Sequence[SeriesCheck]) -> int:
    """Write the verdicts that are news, and return their number: a quiet night adds nothing."""
    now = datetime.now(UTC)
    tables = [_rows(check, now) for check in checks if check.checkpoint]
    if not tables:
        return 0
    with connect(store.location) as connection:
        connection.register("judged", pa.concat_tables(tables))
        news = connection.sql(query_text("new_verdicts")).to_arrow_table().cast(_SCHEMA)
    if len(news):
        name = key_of([(check.series, check.suite) for check in checks], now.isoformat())
        store.write(table_file("verdicts", name), [news])
    return len(news)


def _rows(check: SeriesCheck, now: datetime) -> pa.Table:
    history = check.history
    cells = at, track = np.nonzero(history.codes != Reason.ABSENT)
    good = history.last_good[cells]
    good = pa.array(good, mask=good < 0)

    def spread(items: Sequence[object], name: str, indices: pa.Array) -> pa.Array:
        values = [getattr(item, name) for item in items]
        return pa.array(values, _SCHEMA.field(name).type).take(indices)

    slices = [each.slice for each in history.tracks]
    of_commits = ("series", "checkpoint", "step", "suite", "protocol", "setup", "evaluation")
    columns = {
        **{name: spread(history.commits, name, at) for name in of_commits},
        **{name: spread(slices, name, track) for name in ("corpus", "language", "domain")},
        "metric": spread(history.tracks, "metric", track),
        "verdict": history.verdicts[cells],
        "reason": history.reasons[cells],
        # from_pandas: NaN, which stands for unknown, becomes null.
        "change": pa.array(history.change[cells], from_pandas=True),
        "detectable": pa.array(history.detectable[cells], from_pandas=True),
        "last_good": spread(history.commits, "checkpoint", good),
        "last_good_step": spread(history.commits, "step", good),
        "judged_at": pa.repeat(now, len(at)),
    }
    return pa.table(columns, _SCHEMA)
