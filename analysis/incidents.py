"""Slices that went red at the same checkpoint are one incident, told in a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from pplflow.analysis.lineage import Checkpoint
from pplflow.analysis.rule import Reason
from pplflow.analysis.verdicts import Track, VerdictHistory
from pplflow.analysis.wording import change_text

State = Literal["new", "ongoing", "recovered"]


@dataclass(frozen=True)
class Incident:
    state: State
    summary: str
    tracks: tuple[Track, ...]  # worst first; of an open incident, those that are still red
    first_bad: Checkpoint
    worst: Checkpoint  # the newest, while it is open
    last_good: Checkpoint | None
    recovered_at: Checkpoint | None
    is_current: bool  # open, or recovered since the night before


class _Episode(NamedTuple):
    """One track's unbroken run of red checkpoints."""

    start: int
    end: int  # the first checkpoint after it
    track: int
    last_good: int


def find_incidents(history: VerdictHistory, seen: int) -> list[Incident]:
    """Open ones first, then the latest first. Checkpoints up to `seen` were reported before."""
    # A gradual fault turns slices red on different nights, after the same last good one.
    by_start: dict[int, list[_Episode]] = {}
    by_last_good: dict[int, list[_Episode]] = {}
    groups: list[list[_Episode]] = []
    for episode in _episodes(history):
        group = by_start.get(episode.start) or by_last_good.get(episode.last_good)
        if not group or (episode.start not in by_start and group[0].end < episode.start):
            groups.append(group := [])
        group.append(episode)
        by_start[episode.start] = by_last_good[episode.last_good] = group
    incidents = [_incident(history, group, seen) for group in groups[::-1]]
    return sorted(incidents, key=lambda incident: incident.state == "recovered")


def _episodes(history: VerdictHistory) -> list[_Episode]:
    edges = np.diff(history.red.astype(np.int8), axis=0, prepend=0, append=0).T
    tracks, starts = np.nonzero(edges > 0)
    ends = np.nonzero(edges < 0)[1]
    return sorted(
        _Episode(int(start), int(end), int(track), int(history.last_good[start, track]))
        for track, start, end in zip(tracks, starts, ends, strict=True)
        # A slice that left the suite did not recover.
        if end == len(history.checkpoints) or history.codes[end, track] != Reason.ABSENT
    )


def _incident(history: VerdictHistory, episodes: Sequence[_Episode], seen: int) -> Incident:
    checkpoints = history.checkpoints
    start, end = episodes[0].start, max(episode.end for episode in episodes)
    is_open = end == len(checkpoints)
    episodes = [episode for episode in episodes if episode.end == end or not is_open]
    members = np.unique([episode.track for episode in episodes])
    sizes = np.nan_to_num(np.abs(history.change[start:end, members]))
    sizes[history.codes[start:end, members] == Reason.NOT_FINITE] = np.inf
    sizes[~history.red[start:end, members]] = -1
    worst = end - 1 if is_open else start + int(sizes.max(axis=1).argmax())
    members = members[np.argsort(-sizes[worst - start], kind="stable")]
    good = min(episode.last_good for episode in episodes)
    last_good = checkpoints[good] if good >= 0 else None
    tracks = tuple(history.tracks[track] for track in members)

    what = _what(
        tracks, Reason(history.codes[worst, members[0]]), history.change[worst, members[0]]
    )
    summary = f"{_name(tracks, history.tracks)}: {what}"
    if is_open:
        summary += f", since {checkpoints[start]}"
    else:
        summary += f" at {checkpoints[worst]}, recovered at {checkpoints[end]}"
    return Incident(
        state="recovered" if not is_open else "new" if start > seen else "ongoing",
        summary=f"{summary}; last good: {last_good or 'none'}.",
        tracks=tracks,
        first_bad=checkpoints[start],
        worst=checkpoints[worst],
        last_good=last_good,
        recovered_at=None if is_open else checkpoints[end],
        is_current=end > seen,
    )


def _what(tracks: Sequence[Track], reason: Reason, change: float) -> str:
    if reason == Reason.NOT_FINITE:
        return "the loss is not finite"
    if np.isnan(change):
        return "regressed when last seen, and no longer scored in that way"
    metric = tracks[0].metric
    size = f"{'perplexity' if metric == 'ppl' else metric} {change_text(metric, change)}"
    if reason == Reason.BEHIND:
        size = f"fell behind the others, {size} against its expected progress"
    if reason == Reason.UNRESOLVED:
        size += " before the setup changed"
    several = len({track.slice for track in tracks}) > 1
    return f"{size} at worst ({tracks[0].slice})" if several else size


def _name(tracks: Sequence[Track], everything: Sequence[Track]) -> str:
    slices, all_slices = ({track.slice for track in some} for some in (tracks, everything))
    if len(slices) == 1:
        return str(tracks[0].slice)
    if slices == all_slices:
        return f"All {len(slices)} slices"
    for label in ("language", "domain", "corpus"):
        if len(values := {getattr(labels, label) for labels in slices}) == 1:
            return f"{label.capitalize()} {values.pop()} ({len(slices)} slices)"
    return f"{len(slices)} of {len(all_slices)} slices"
