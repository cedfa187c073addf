"""A series' history, in the shapes that the report's charts and tables take."""

from base64 import b64encode
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pplflow.analysis.check import SeriesCheck
from pplflow.analysis.scored import as_level
from pplflow.analysis.verdicts import VERDICTS, VerdictHistory

_LATEST = 10


@dataclass(frozen=True)
class CheckpointRow:
    name: str
    scored_at: datetime
    protocol: str
    new_setup: bool
    verdicts: dict[str, int]  # worst first
    ppl: float | None  # of all its plain text


def chart_data(check: SeriesCheck) -> dict[str, Any]:
    """The arrays are checkpoints x tracks. As JSON numbers they would be three times the size."""
    history = check.history
    codes, firsts = np.unique(history.codes, return_index=True)
    meanings = zip(history.verdicts.flat[firsts], history.reasons.flat[firsts], strict=True)
    starts = [i.last_good or i.first_bad for i in check.incidents if i.is_current]
    return {
        "checkpoints": [
            {"name": checkpoint.name, "step": checkpoint.step, "newSetup": new}
            for checkpoint, new in zip(history.checkpoints, _new_setups(history), strict=True)
        ],
        "tracks": [vars(track.slice) | {"metric": track.metric} for track in history.tracks],
        "order": _worst_first(check),
        "troubleFrom": min(map(history.checkpoints.index, starts), default=None),
        "meanings": dict(zip(codes.tolist(), meanings, strict=True)),
        "codes": _packed(history.codes, "u1"),
        **{name: _packed(getattr(history, name), "<f4") for name in ("value", "change", "band")},
    }


def latest_checkpoints(history: VerdictHistory) -> list[CheckpointRow]:
    rows = []
    columns = (history.commits, history.verdicts, _new_setups(history))
    for commit, verdicts, new in zip(*(column[-_LATEST:] for column in columns), strict=True):
        text = [commit.all_slices[number].kind == "text" for number in commit.slice_ids]
        loss, tokens = commit.totals[text, 0].sum(), commit.units[text, 0].sum()
        counts = Counter(verdicts)
        row = CheckpointRow(
            commit.checkpoint,
            commit.committed_at,
            commit.protocol,
            new,
            {verdict: counts[verdict] for verdict in VERDICTS if counts[verdict]},
            float(as_level(loss / tokens, True)) if tokens else None,
        )
        rows.append(row)
    return rows[::-1]


def _new_setups(history: VerdictHistory) -> list[bool]:
    setups = [commit.setup for commit in history.commits]
    return [at > 0 and setup != setups[at - 1] for at, setup in enumerate(setups)]


def _worst_first(check: SeriesCheck) -> list[int]:
    """Tracks in trouble at the newest checkpoint by its size, then those that just recovered."""
    history = check.history
    told = {track for i in check.incidents if i.is_current for track in i.tracks}

    def rank(number: int) -> tuple[Any, ...]:
        track, verdict = history.tracks[number], newest[number]
        if verdict in VERDICTS[:3]:
            return VERDICTS.index(verdict), -np.nan_to_num(abs(history.change[-1, number]))
        return 3, track not in told, track.metric != "ppl", track.slice.language, track.slice.domain

    newest = history.verdicts[-1] if history.tracks else ()
    return sorted(range(len(history.tracks)), key=rank)


@np.errstate(over="ignore")
def _packed(array: NDArray[Any], dtype: str) -> str:
    return b64encode(array.astype(dtype).tobytes()).decode()
