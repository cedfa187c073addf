"""Choose the text that the report shows token by token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pplflow.analysis.check import SeriesCheck
from pplflow.analysis.explain import Explanation, Piece, explain_slices
from pplflow.analysis.lineage import Checkpoint
from pplflow.analysis.scored import Slice

_INCIDENTS, _SLICES = 3, 3
# A token's loss must move by this many nats for each deeper shade.
_SHADES = (0.25, 1.0, 2.5)


@dataclass(frozen=True)
class Exhibit:
    before: Checkpoint
    after: Checkpoint
    is_incident: bool
    explanations: Sequence[Explanation]


def exhibits(store: str, check: SeriesCheck) -> list[Exhibit]:
    """Each current incident against its last good checkpoint. With none, the last two."""
    history = check.history
    commits = dict(zip(history.checkpoints, history.commits, strict=True))

    def exhibit(before: Checkpoint, after: Checkpoint, slices: list[Slice], red: bool) -> Exhibit:
        return Exhibit(
            before, after, red, explain_slices(store, commits[before], commits[after], slices)
        )

    found = [
        exhibit(i.last_good, i.worst, [*dict.fromkeys(t.slice for t in i.tracks)][:_SLICES], True)
        for i in check.incidents[:_INCIDENTS]
        if i.is_current and i.last_good
    ]
    if len(commits) < 2 or any(incident.is_current for incident in check.incidents):
        return found
    before, after = history.checkpoints[-2:]
    rises = [
        (rise, track.slice)
        for track, rise in zip(history.tracks, history.change[-1], strict=True)
        if track.metric == "ppl"
        and not math.isnan(rise)
        and commits[after].same_tokens(commits[before], track.slice.corpus)
    ]
    return [exhibit(before, after, [max(rises)[1]], False)] if rises else []


def shade(piece: Piece) -> str:
    """The piece's class in the style sheet."""
    if piece.before is None or piece.after is None:
        return "context"
    if not math.isfinite(change := piece.after - piece.before):
        return "lost"
    return f"{'up' if change > 0 else 'down'}{sum(abs(change) >= step for step in _SHADES)}"
